"""The commands that run a model without training it: `preview` and `eval`."""

from typing import Annotated

import typer

from seatrial.cli.arguments import FromEnv, OptionalConfig, Overrides, run_configured_flow

commands = typer.Typer()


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
) -> None:
    """Score the model, or a checkpoint, on the held-out tasks."""
    run_configured_flow("score", config, overrides, from_env, checkpoint=checkpoint)
