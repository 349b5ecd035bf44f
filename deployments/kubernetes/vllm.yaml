# The sampler: one vLLM server on each GPU. trainer.yaml lists the replicas by name.
apiVersion: v1
kind: Service
metadata: {name: vllm}
spec:
  clusterIP: None
  selector: {app: vllm}
  ports: [{port: 8000}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: vllm}
spec:
  replicas: 4
  serviceName: vllm
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: vllm}}
  template:
    metadata: {labels: {app: vllm}}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # Or the service would set VLLM_PORT, which vLLM reads.
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: vllm
          command:
            - vllm
            - serve
            - /shared/model  # The config's model.name.
            - --host=$(POD_IP)
            - --port=8000
            - --max-model-len=32768  # At least the config's rollout.max_context.
            - --logprobs-mode=processed_logprobs
            - --generation-config=vllm
            - --middleware=seatrial_key.RequireKey
            - --enable-prefix-caching
            - --disable-uvicorn-access-log
            - --language-model-only
            - --max-num-seqs=256
            - --hf-overrides.head_dtype=float32
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: VLLM_API_KEY, valueFrom: {secretKeyRef: {name: keys, key: vllm.key}}}
            - {name: PYTHONPATH, value: /middleware}
            - {name: VLLM_SERVER_DEV_MODE, value: "1"}
            - {name: VLLM_HOST_IP, value: 127.0.0.1}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - {name: DO_NOT_TRACK, value: "1"}
            - {name: HF_HUB_OFFLINE, value: "1"}
            - {name: HOME, value: /scratch}
            - {name: USER, value: seatrial}
          # The pod has no name in DNS until this has succeeded. A server that is busy later keeps its name.
          startupProbe:
            httpGet: {path: /health, port: 8000}
            periodSeconds: 10
            failureThreshold: 120
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: shared, mountPath: /shared, readOnly: true}  # New weights arrive in the run folder.
            - {name: middleware, mountPath: /middleware}
            - {name: scratch, mountPath: /scratch}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shared, persistentVolumeClaim: {claimName: shared}}
        - {name: middleware, configMap: {name: middleware}}
        - {name: scratch, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
