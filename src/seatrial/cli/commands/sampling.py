"""The commands that run a model without training it: `preview`, `eval` and `teach`."""

import json
from contextlib import nullcontext
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated, Any

import typer

from seatrial.base.errors import SetupError
from seatrial.cli.arguments import (
    ConfigArguments,
    FromEnv,
    OptionalConfig,
    Overrides,
    config_arguments,
    run_configured_flow,
)
from seatrial.gateway.endpoints.addresses import KEY_VARIABLE, withholding_secrets
from seatrial.gateway.endpoints.options import check_options

commands = typer.Typer()


class Split(StrEnum):
    HELD_OUT = "held-out"
    TRAIN = "train"
    ALL = "all"


AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, and the log on standard error.")]
KeyVariable = Annotated[
    str | None,
    typer.Option(metavar="NAME", help=f"The environment variable with the endpoint's key. By default {KEY_VARIABLE}."),
]
ExtraBody = Annotated[str | None, typer.Option(metavar="JSON", help="More fields for each request to the endpoint.")]


@commands.command()
def preview(
    config: OptionalConfig = None,
    overrides: Overrides = None,
    from_env: FromEnv = False,
    tasks: Annotated[int, typer.Option(min=1, help="The number of tasks to show.")] = 2,
    samples: Annotated[int, typer.Option(min=1, help="The number of rollouts of each task.")] = 2,
) -> None:
    """Run a few rollouts and show them, without training."""
    run_configured_flow("preview", config, overrides, from_env, tasks=tasks, samples=samples)


@commands.command("eval")
def evaluate(
    config: OptionalConfig = None,
    overrides: Overrides = None,
    from_env: FromEnv = False,
    checkpoint: Annotated[
        str | None,
        typer.Option(help="The checkpoint to score: its folder, a step of the config's run, `latest` or `best`."),
    ] = None,
    endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="Score the model of this OpenAI-compatible server.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The endpoint's name for the model. By default model.name.")
    ] = None,
    key_variable: KeyVariable = None,
    extra_body: ExtraBody = None,
    samples: Annotated[
        int | None,
        typer.Option(min=1, help="Rollouts of each task, for pass@k. Several are sampled at rollout.temperature."),
    ] = None,
    split: Annotated[Split, typer.Option(help="The tasks to score.")] = Split.HELD_OUT,
    as_json: AsJson = False,
) -> None:
    """Score the model, a checkpoint or an endpoint on the held-out tasks."""
    check_options(endpoint, checkpoint=checkpoint, endpoint_options=[model, key_variable, extra_body])
    _run(
        "score",
        config_arguments(config, overrides, from_env),
        as_json,
        checkpoint=checkpoint,
        samples=samples,
        split=split.value,
        endpoint=endpoint,
        model=model,
        key_variable=key_variable,
        extra_body=_parse_extra_body(extra_body),
    )


@commands.command()
def teach(
    endpoint: Annotated[str, typer.Option(metavar="URL", help="The OpenAI-compatible server of the teacher.")],
    config: OptionalConfig = None,
    overrides: Overrides = None,
    from_env: FromEnv = False,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The teacher's name, if the endpoint serves several models.")
    ] = None,
    key_variable: KeyVariable = None,
    extra_body: ExtraBody = None,
    tasks: Annotated[int, typer.Option(min=1, help="The most training tasks to try.")] = 256,
    tries: Annotated[int, typer.Option(min=1, help="The most rollouts of a task. They end at its first pass.")] = 4,
    as_json: AsJson = False,
) -> None:
    """Collect a served model's rewarded episodes, for data.warm_start."""
    _run(
        "teach",
        config_arguments(config, overrides, from_env),
        as_json,
        tasks=tasks,
        tries=tries,
        endpoint=endpoint,
        model=model,
        key_variable=key_variable,
        extra_body=_parse_extra_body(extra_body),
    )


def _run(flow: str, arguments: ConfigArguments, as_json: bool, **parameters: Any) -> None:
    from seatrial.cli.display import printing_to_stderr

    with printing_to_stderr() if as_json else nullcontext():
        result = _run_sampling_flow(flow, arguments, **parameters)
    if as_json:
        print(json.dumps(result))


def _run_sampling_flow(flow: str, arguments: ConfigArguments, endpoint: str | None, **parameters: Any) -> Any:
    """Run the flow `score` or `teach`. Prefect gets the endpoint's URL without its secrets."""
    from seatrial.cli.launch import run_flow
    from seatrial.config import load_config
    from seatrial.reporting.launches import note_command_start

    note_command_start()
    only_scores = flow == "score"
    # A mistake in the config is reported at once, before Prefect's server starts.
    load_config(
        arguments.config,
        arguments.overrides,
        from_env=arguments.from_env,
        only_scores=only_scores,
        is_served=only_scores and endpoint is not None,
    )
    with withholding_secrets(endpoint, parameters["key_variable"]) as url:
        return run_flow(flow, **asdict(arguments), endpoint=url, **parameters)


def _parse_extra_body(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        fields = json.loads(text)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise SetupError("""--extra-body: give a JSON object, such as '{"reasoning_effort": "low"}'.""")
    return fields
