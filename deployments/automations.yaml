# `seatrial serve` and `seatrial deploy` create these. So does `prefect automation create --from-file automations.yaml`.
automations:
  - name: Seatrial - mark a silent run as crashed
    description: A run whose machine has died would stay Running for ever.
    trigger:
      type: event
      posture: Proactive
      match:
        prefect.resource.id: prefect.flow-run.*
      match_related:
        prefect.resource.role: flow
        prefect.resource.name: seatrial-*
      for_each: [prefect.resource.id]
      after: [prefect.flow-run.heartbeat]
      expect:
        - prefect.flow-run.heartbeat
        - prefect.flow-run.Completed
        - prefect.flow-run.Failed
        - prefect.flow-run.Cancelled
        - prefect.flow-run.Crashed
        - prefect.flow-run.TimedOut
      threshold: 1
      # Longer than an outage of the server that a run survives, which silences a live run too.
      within: 600
    actions:
      - type: change-flow-run-state
        state: CRASHED
        message: >-
          No heartbeat for 10 minutes. Retry resumes a deployed run. The artifact seatrial-folder has a command that
          resumes any training run.
