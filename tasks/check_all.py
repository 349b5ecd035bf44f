from seatrial.loop import check_all as library
from seatrial.loop.active import active_run
from seatrial.tasks.artifacts import note
from seatrial.tasks.stage import stage


@stage("check all tasks")
async def check_all(repeats: int) -> None:
    await note("tasks", await library.check_all(active_run(), repeats))
