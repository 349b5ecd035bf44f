"""Downloads a checkpoint of a run on Cortex. Its weights are in Snowflake, and only a job can export them."""

from pathlib import Path

from seatrial.driver.open_run import side_run
from seatrial.flows.support.defining import run_flow
from seatrial.flows.support.lifetime import running
from seatrial.training.saving.checkpoint_model import plan_save, save_through_backend


@run_flow("seatrial-save")
async def save(run_dir: str, out: str, step: int, adapter: bool = False) -> None:
    """The job has a lease in a side folder of the run, so it is released however this process ends."""
    request = plan_save(Path(run_dir), Path(out), str(step), as_adapter=adapter, start_job=True)
    async with running(side_run(request.config, "save"), completion_message="Saving done!") as run:
        await save_through_backend(request, run.backend)
