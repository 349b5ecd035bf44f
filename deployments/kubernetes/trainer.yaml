# The driver, with the trainer's first eight ranks, and a pod for each further node of ranks.
apiVersion: v1
kind: Service
metadata: {name: driver}
spec:
  clusterIP: None
  selector: {app: driver}
  ports: [{port: 29400}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: driver}
spec:
  # A new pod resumes the run. It starts only when the old one has gone, because a run folder has one writer.
  backoffLimit: 3
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
      - {action: FailJob, onExitCodes: {containerName: driver, operator: In, values: [2]}}  # The set-up is wrong.
  template:
    metadata: {labels: {app: driver, trains: "true"}}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: wait-for-vllm
          image: seatrial
          command: [sh, -c, 'for name; do until getent hosts "$name"; do sleep 5; done; done', sh]
          args: [vllm-0.vllm, vllm-1.vllm, vllm-2.vllm, vllm-3.vllm]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      containers:
        - name: driver
          image: seatrial
          workingDir: /shared
          command:
            - seatrial
            - run
            - seatrial.yaml
            - rollout.workers=tls://scheduler:8786
            - rollout.certificates=/certificates
            - rollout.driver_port=8790
            - rollout.concurrency=128
            - trainer.ranks.nodes=2
            - trainer.ranks.per_node=8
            - trainer.ranks.address=$(POD_IP)
            - trainer.vllm.urls=[vllm-0.vllm:8000,vllm-1.vllm:8000,vllm-2.vllm:8000,vllm-3.vllm:8000]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: SEATRIAL_RANKS_KEY, valueFrom: {secretKeyRef: {name: keys, key: ranks.key}}}
            - {name: VLLM_API_KEY, valueFrom: {secretKeyRef: {name: keys, key: vllm.key}}}
            - {name: SEATRIAL_CACHE, value: /shared/cache}
            - {name: HF_HUB_OFFLINE, value: "1"}
            - {name: HOME, value: /scratch}
            - {name: USER, value: seatrial}
          resources:
            requests: {cpu: "32", memory: 256Gi}
            limits: {memory: 256Gi, nvidia.com/gpu: 8}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: certificates, mountPath: /certificates, readOnly: true}
            - {name: scratch, mountPath: /scratch}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shared, persistentVolumeClaim: {claimName: shared}}
        - {name: certificates, secret: {secretName: certificates, defaultMode: 288}}  # 0440
        - {name: scratch, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
# These pods end by themselves, and free their GPUs, after half an hour without a driver.
apiVersion: batch/v1
kind: Job
metadata: {name: ranks}
spec:
  # Both are trainer.ranks.nodes less one.
  parallelism: 1
  completions: 1
  template:
    metadata: {labels: {app: ranks, trains: "true"}}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: ranks
          image: seatrial
          workingDir: /shared
          command: [torchrun, --standalone, --nproc-per-node=8, --max-restarts=100, -m, seatrial.trainer.join, "driver:29400"]
          env:
            - {name: SEATRIAL_RANKS_KEY, valueFrom: {secretKeyRef: {name: keys, key: ranks.key}}}
            - {name: HF_HUB_OFFLINE, value: "1"}
            - {name: HOME, value: /scratch}
            - {name: USER, value: seatrial}
          resources:
            requests: {cpu: "32", memory: 256Gi}
            limits: {memory: 256Gi, nvidia.com/gpu: 8}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: scratch, mountPath: /scratch}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shared, persistentVolumeClaim: {claimName: shared}}
        - {name: scratch, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
