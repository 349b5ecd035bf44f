"""The training run."""

from seatrial.base.errors import RunStoppedError
from seatrial.config import read_config
from seatrial.config.resuming import with_stored_settings
from seatrial.driver.open_run import OpenRun
from seatrial.flows.support.defining import deployment, flow_run, run_flow, step_flow
from seatrial.flows.support.lifetime import running, with_components
from seatrial.runs.records import TaskSplit
from seatrial.runs.schedules.folders import claim_series
from seatrial.tasks.checks import check_setup, try_first_task
from seatrial.tasks.finish import publish
from seatrial.tasks.prepare import export, inherit, provision, warm_start
from seatrial.tasks.step import evaluate, record, roll_out, sync, update
from seatrial.training.evaluation import is_evaluation_due
from seatrial.training.steps import fits_another_step, steps_to_go


@run_flow("seatrial-run")
async def train(
    config: str | None, overrides: list[str] | None = None, scheduled: bool = False, from_env: bool = False
) -> str:
    """Trains a model, or resumes its unfinished run. Returns the run folder.

    With `scheduled`, each flow run has a folder of its own inside `run.dir`, and its retry resumes there.
    """
    settings = read_config(config, overrides or (), from_env=from_env)
    if scheduled:
        series = claim_series(settings, deployment.name)
        settings = settings.in_folder(series.folder_for(str(flow_run.id)))
    settings = with_stored_settings(settings)

    async with running(settings, completion_message="Training done!") as run:  # It ends with the cleanup stage.
        findings = await check_setup()
        tasks = await export()
        async with with_components(run, findings.tokenizer, tasks) as components:
            await try_first_task()
            if settings.run.continue_from:
                await inherit()
            if settings.data.warm_start and not run.store.origin():
                await warm_start()
            await provision()
            await _evaluate_if_due(run, tasks)
            steps = steps_to_go(run.store, settings.trainer.max_training_steps)
            for step in steps:
                if step > steps.start and not fits_another_step(run.store.step(step - 1), run.stopper.seconds_left):
                    with run.clock.during("checkpoint"):
                        await components.weights.checkpoint(step - 1)
                    raise RunStoppedError("run.max_hours, which has no room for another step")
                await train_step(step)
                await _evaluate_if_due(run, tasks)
            await publish()
    return str(run.store.path)


@step_flow
async def train_step(step: int) -> None:
    await roll_out(step)
    metrics = await update(step)
    await sync(step)
    await record(step, metrics)


async def _evaluate_if_due(run: OpenRun, tasks: TaskSplit) -> None:
    if tasks.eval and is_evaluation_due(run.config.trainer, run.store):
        step = run.store.steps_done()
        await evaluate(step, version=step)
