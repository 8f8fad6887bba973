"""`traincast topology`: the ready-made clusters, a look at any topology, and importing your own."""

from pathlib import Path
from typing import Annotated

import typer

from traincast.cli.console import print_table, say
from traincast.errors import InputError
from traincast.files.text import hyphenated, printable

app = typer.Typer(help="List, draw or import clusters.", no_args_is_help=True)


@app.command("list")
def list_topologies() -> None:
    """List the ready-made topologies, and the links that any topology can name.

    Example: traincast topology list
    """
    from traincast.files.shipped import shipped
    from traincast.network.links import catalogue
    from traincast.network.load import load_topology
    from traincast.report.topology import one_line

    rows = [one_line(load_topology(str(path))) for path in shipped("topologies").values()]
    print_table(["name", "devices", "joined by", "NICs", "fabric", "USD/hour"], rows, left=range(5))
    say()
    say(f"Links between devices: {', '.join(catalogue('node'))}")
    say(f"Links between nodes: {', '.join(catalogue('network'))}")


@app.command()
def show(
    topology: Annotated[str, typer.Argument(help="A ready-made name or a YAML file.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Also draw it in this HTML file.")] = None,
    nodes: Annotated[int | None, typer.Option(help="The size to show. Default: its own, or enough to see it.")] = None,
    as_yaml: Annotated[bool, typer.Option("--yaml", help="Print it as one file, to copy and edit.")] = False,
) -> None:
    """Summarise a topology, and draw it.

    Example: traincast topology show dgx1-v100 -o dgx1.html
    """
    from traincast.files.output import write_files
    from traincast.files.shipped import locate
    from traincast.network.load import load_topology
    from traincast.network.write import topology_yaml
    from traincast.predict.overview import overview_of
    from traincast.report.page import MARK
    from traincast.report.topology import summary, topology_page

    if nodes is not None and nodes < 1:
        raise InputError(f"--nodes: must be at least 1; got {nodes}")
    cluster = load_topology(topology)
    overview = overview_of(cluster, nodes)
    if output:
        write_files({output: topology_page(overview)}, marks=[MARK], inputs=[locate("topologies", topology)])
    if as_yaml:
        print(printable(topology_yaml(cluster)), end="")
        return
    print_table([cluster.name, cluster.description], summary(overview), left=(0, 1))
    for note in cluster.notes:
        say(note, bullet=True)
    say(f"Wrote {output}." if output else "-o FILE.html draws it.")


@app.command("import")
def import_files(
    files: Annotated[
        list[Path],
        typer.Argument(help="nvidia-smi topo -m, rocm-smi --showtopo, NCCL's XML, Slurm's topology, ibnetdiscover."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The topology file to write (.yaml).")],
    device: Annotated[str | None, typer.Option(help="The GPU, where the files do not name it.")] = None,
    link: Annotated[str | None, typer.Option(help="The network's link, such as roce-100g.")] = None,
    node: Annotated[str | None, typer.Option(help="A topology that lends its node, such as dgx-h100.")] = None,
) -> None:
    """Make a topology from a node's file, a fabric's file, or both.

    Example: traincast topology import smi.txt topology.conf --device a100 -o lab.yaml
    """
    from traincast.errors import suggest
    from traincast.files.output import sealed, write_files
    from traincast.network.importers.assemble import import_topology
    from traincast.network.importers.facts import NOT_USED, WARNING
    from traincast.network.links import NetworkLink, catalogue
    from traincast.network.load import load_topology
    from traincast.network.write import topology_yaml
    from traincast.predict.overview import overview_of
    from traincast.report.topology import summary

    if link and hyphenated(link) not in catalogue("network"):
        raise InputError(f'--link: "{link}" is not known; {suggest(link, catalogue("network"))}')
    nic_link, like = NetworkLink.model_validate(link) if link else None, load_topology(node) if node else None
    cluster = import_topology(files, output.stem, device, nic_link, like)
    rows = summary(overview_of(cluster))
    heading = "Imported by traincast. Check the notes; edit it as any other topology."
    write_files(
        {output: sealed(topology_yaml(cluster, heading))},
        marks=[heading],
        inputs=[*files, *(Path(name) for name in (device, node) if name)],
    )
    print_table([cluster.name, cluster.description], rows, left=(0, 1))
    say()
    for note in sorted(cluster.notes, key=lambda note: (not note.startswith(WARNING), note.startswith(NOT_USED))):
        say(note if note.startswith((WARNING, NOT_USED)) else f"Assumed: {note}", bullet=True)
    say(f"Wrote {output}.")
