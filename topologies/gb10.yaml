# The same machine, by the name of its chip: other makers sell it too.
extends: dgx-spark
