"""`hwplugin export`: a saved plan as a script, as Kubernetes manifests or as a systemd unit."""

from enum import StrEnum
from typing import Annotated

import typer

from hwplugin.cli.service_options import ExposeRouter, PlanFile, RouterPort, StopTimeout
from hwplugin.errors import BadInputError
from hwplugin.launch.export.kubernetes import manifests
from hwplugin.launch.export.options import DEFAULT_NAME, ExportOptions
from hwplugin.launch.export.pods import MODELS_FOLDER, Site
from hwplugin.launch.export.systemd import unit
from hwplugin.launch.plan import SplitPlan, load_plan
from hwplugin.launch.scripts import Format, script
from hwplugin.launch.service.options import STOP_SECONDS


class Target(StrEnum):
    SHELL = Format.SHELL
    SLURM = Format.SLURM
    RAY = Format.RAY
    KUBERNETES = "kubernetes"
    SYSTEMD = "systemd"


def export(
    plan: PlanFile,
    form: Annotated[Target, typer.Option("--format", help="What starts the nodes.")] = Target.SHELL,
    *,
    name: Annotated[str, typer.Option(help="Of the unit, or of the objects.")] = DEFAULT_NAME,
    router_port: RouterPort = None,
    stop_timeout: StopTimeout = STOP_SECONDS,
    expose_router_without_key: ExposeRouter = False,
    image: Annotated[str | None, typer.Option(help="The pods' container image.")] = None,
    decode_image: Annotated[
        str | None, typer.Option(help="Another image for the decode role.")
    ] = None,
    device_resource: Annotated[
        str | None, typer.Option(help="What the cluster calls a device, if not the usual.")
    ] = None,
    rdma_resource: Annotated[
        str | None, typer.Option(help="What the cluster calls RDMA, such as rdma/ib.")
    ] = None,
    model_claim: Annotated[
        str | None, typer.Option(help=f"A PersistentVolumeClaim to mount on {MODELS_FOLDER}.")
    ] = None,
) -> None:
    """Print what starts a saved plan."""
    saved, target = load_plan(plan), Target(form)
    options = ExportOptions(name, router_port, stop_timeout, expose_router_without_key)
    of_site = (decode_image, device_resource, rdma_resource, model_claim)
    if target is Target.KUBERNETES:
        if image is None:
            raise BadInputError("The pods need an image.", "Name one with --image.")
        text = manifests(saved, options, Site(image, *of_site))
    elif image or any(of_site):
        raise BadInputError(f"The format {target} has no pods.", "Use --format kubernetes.")
    elif target is Target.SYSTEMD:
        text = unit(saved, plan, options)
    elif options != ExportOptions() or isinstance(saved, SplitPlan):
        raise BadInputError(
            "A script starts plain replicas, with no roles, router or draining.",
            "Use `hwplugin launch`, also under srun, or the format kubernetes or systemd.",
        )
    else:
        text = script(saved, Format(target))
    print(text, end="")
