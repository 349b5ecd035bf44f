from seatrial.loop import lineage, publishing
from seatrial.loop.active import active_run
from seatrial.tasks import dashboard
from seatrial.tasks.artifacts import note
from seatrial.tasks.stage import stage


@stage("publish")
async def publish() -> None:
    run = active_run()
    await note("summary", await publishing.publish(run))
    dashboard.announce(run, "model.published", {"step": run.store.steps_done(), "best": lineage.is_best(run)})
