from seatrial.loop import preparation
from seatrial.loop.active import active_run
from seatrial.tasks.stage import stage


@stage("provision")
async def provision() -> None:
    await preparation.provision(active_run())
