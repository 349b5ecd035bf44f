"""Scores a model or a checkpoint, with no training."""

from typing import Any

from seatrial.base.errors import SetupError
from seatrial.config import load_config
from seatrial.driver.open_run import side_run
from seatrial.flows.support.defining import deployment, run_flow
from seatrial.flows.support.lifetime import running, with_components
from seatrial.runs.schedules.folders import folder_of
from seatrial.tasks.checks import check_setup, try_first_task
from seatrial.tasks.prepare import export, provision
from seatrial.tasks.step import evaluate
from seatrial.training.finding_checkpoints import find_checkpoint


@run_flow("seatrial-eval")
async def score(
    config: str | None, overrides: list[str] | None = None, checkpoint: str | None = None, from_env: bool = False
) -> dict[str, Any]:
    """Scores `model.name`, or else `checkpoint`: a folder, a step of the config's run, `latest` or `best`."""
    settings = load_config(config, overrides or (), from_env=from_env)
    checkpoint_dir = None
    trained_run = None
    step = 0
    if checkpoint:
        settings = settings.in_folder(folder_of(settings, deployment.name))
        checkpoint_dir, step = find_checkpoint(settings.run_dir, checkpoint)
        trained_run = checkpoint_dir.parents[1]

    async with running(side_run(settings, "eval"), completion_message="Evaluation done!") as run:
        findings = await check_setup(trains=False)
        tasks = await export(weights_from=trained_run, trains=False, only_scores=True)
        if not tasks.eval:
            raise SetupError("data.eval: there is no held-out task. Set data.eval, and trainer.eval_max_tasks above 0.")
        async with with_components(run, findings.tokenizer, tasks, checkpoint_dir):
            await try_first_task(held_out=True)
            await provision()
            return await evaluate(step, version=0)
