"""Prefect's REST API, called as its UI calls it."""

import os
import shutil

import httpx


def with_new_home(folder, empty_database):
    """The environment of a command that starts a Prefect server of its own."""
    home = folder / "prefect-home"
    home.mkdir()
    shutil.copy(empty_database, home)
    return {**os.environ, "PREFECT_HOME": str(home)}


class Api:
    def __init__(self, url):
        self.url = url

    def call(self, method, path, **body):
        for _ in range(5):
            # The server speaks plain HTTP, and loading the certificates would take longer than the call.
            reply = httpx.request(
                method, f"{self.url}/{path}", json=body or None, trust_env=False, verify=False, timeout=60
            )
            if reply.status_code != 503:  # Its database was locked. Prefect's own clients try again too.
                break
        return reply.raise_for_status().content and reply.json()

    def read(self, kind, **filters):
        return self.call("POST", f"{kind}/filter", **filters)

    def state(self, flow_run):
        return self.call("GET", f"flow_runs/{flow_run}")["state_type"]

    def has_ended(self, flow_run):
        return self.state(flow_run) in ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")

    def history(self, flow_run):
        """A line for each state that the flow run has had."""
        states = self.call("GET", f"flow_run_states/?flow_run_id={flow_run}")
        return [f"{each['timestamp']} {each['name']}: {each['message']}" for each in states]

    def steps(self, flow_run):
        return self.read("flow_runs", flow_runs={"parent_flow_run_id": {"any_": [flow_run]}}, sort="START_TIME_ASC")

    def name_and_tags(self, flow_run):
        found = self.call("GET", f"flow_runs/{flow_run}")
        return found["name"], set(found["tags"]) - {"auto-scheduled"}

    def artifacts(self, flow_run):
        found = self.read("artifacts", flow_runs={"id": {"any_": [flow_run]}})
        data = {each["key"].removeprefix("seatrial-"): each["data"] for each in found}
        assert len(data) == len(found), "steps and retries update an artifact, and add none"
        return data

    def cancel(self, flow_run):
        self.call("POST", f"flow_runs/{flow_run}/set_state", state={"type": "CANCELLING"}, force=False)

    def retry(self, flow_run):
        state = {"type": "SCHEDULED", "name": "AwaitingRetry", "message": "Retry from the UI"}
        assert self.call("POST", f"flow_runs/{flow_run}/set_state", state=state)["status"] == "ACCEPT"
