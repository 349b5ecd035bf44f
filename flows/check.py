"""Runs every check that a training run makes before it starts a GPU, and says what to expect of the run."""

from seatrial.config import load_config
from seatrial.driver.open_run import side_run
from seatrial.flows.support.defining import run_flow
from seatrial.flows.support.lifetime import running, with_components
from seatrial.tasks.checks import check_setup, show_outlook, try_all_tasks, try_backend, try_first_task
from seatrial.tasks.prepare import export


@run_flow("seatrial-check")
async def check(
    config: str | None,
    overrides: list[str] | None = None,
    all_tasks: bool = False,
    repeats: int = 2,
    live: bool = False,
    from_env: bool = False,
    json_file: str | None = None,
) -> str:
    """Returns the folder that holds the check's log and trials. It starts a trainer only with `live`.

    The verdicts are also written to `json_file`, even if they make the check fail.
    """
    settings = load_config(config, overrides or (), from_env=from_env)
    async with running(side_run(settings, "check"), completion_message="Check done!") as run:
        findings = await check_setup(keep_broken=all_tasks)
        tasks = await export(keep_broken=all_tasks)
        async with with_components(run, findings.tokenizer, tasks):
            if all_tasks:
                await try_all_tasks(repeats, json_file)
            else:
                await try_first_task(tries_cheats=True, json_file=json_file)
            if live:
                await try_backend()
            await show_outlook(findings.trainer, json_file)
    return str(run.store.path)
