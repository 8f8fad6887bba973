"""Every setting of a job, declared once; the frameworks' defaults; and `resolve`, which leaves no setting open."""
