"""Says what the files and a server's command show of how the server will answer, without starting it."""

from collections.abc import Sequence
from typing import Any, TypedDict

from lora_parity.core.cache import Cache
from lora_parity.core.servers import SERVERS
from lora_parity.models.fetch import Sources
from lora_parity.models.processors import takes_images
from lora_parity.models.serving.prediction import Prediction
from lora_parity.models.serving.views import Views
from lora_parity.spec.locations import Location
from lora_parity.spec.serving.command import ServerCommand
from lora_parity.workflows.check.adapter import GivenAdapter
from lora_parity.workflows.check.deployments import deployment_to_judge
from lora_parity.workflows.check.options import CheckOptions


class ServerLook(TypedDict):
    """What is known of one command without measuring. Scripts rely on it."""

    #: The engine's package.
    engine: str
    #: It is the user's own, or else the engine's plain one.
    command: list[str]
    #: Each is a `Diagnosis` as JSON. The `problems` are certain, and the `doubts` take a measurement.
    problems: list[dict[str, Any]]
    doubts: list[dict[str, Any]]
    #: Each is a sentence on what the command is taken to mean.
    assumptions: list[str]
    #: The command with the problems mended that flags can mend. It has not been run. It is None if there are none.
    suggested: list[str] | None


def server_looks(
    options: CheckOptions,
    adapter: GivenAdapter,
    model: Location,
    command: ServerCommand | None,
    releases: Sequence[tuple[str, str]],
    sources: Sources,
    cache: Cache,
) -> list[ServerLook]:
    """Returns a look at the user's command, or else at each engine's plain one.

    It goes by the user's release of an engine if `releases` has just one, and else by the newest.
    """
    views = Views(sources, cache)
    template_options = [options.server.template_options]
    with_images = takes_images(sources.get(model, "config").config())
    trainer = views.trainer(
        adapter.name, model, adapter.location, adapter.files, template_options=template_options, with_images=with_images
    )
    asked = [engine.server for engine in options.asked_engines() if engine.server]
    servers = [server for server in SERVERS if server in asked or not asked]
    looks = []
    for server in [command.server] if command else servers:
        versions = [version for engine, version in releases if engine == server.package]
        version = versions[0] if len(versions) == 1 else None
        prediction = Prediction(views, trainer, version)
        deployment = deployment_to_judge(options, adapter, model, command or server, version)
        mismatches = prediction.mismatches(deployment)
        mended = prediction.mended(deployment).command
        look = ServerLook(
            engine=deployment.command.server.package,
            command=deployment.command.words,
            problems=[mismatch.cause.to_json() for mismatch in mismatches if mismatch.certain],
            doubts=[mismatch.cause.to_json() for mismatch in mismatches if mismatch.is_doubt],
            assumptions=deployment.doubts,
            suggested=None if mended == deployment.command else mended.words,
        )
        looks.append(look)
    return looks
