from seatrial.loop import preparation, warm_start
from seatrial.loop.active import active_run
from seatrial.tasks.stage import stage


@stage("export")
async def export(vets: bool = True) -> None:
    await preparation.export(active_run(), vets=vets)
    await warm_start.read_examples(active_run())
