# What outlasts a run: the namespace, its storage and its firewall. Apply this once. docs/clusters.md explains it.
apiVersion: v1
kind: Namespace
metadata:
  name: seatrial
  labels:
    # No pod is privileged. But the workers' seccomp and AppArmor settings are outside the `baseline` level.
    pod-security.kubernetes.io/enforce: privileged
---
# It holds seatrial.yaml, the tasks, the model and the run folders. Its file system must support flock.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: shared, namespace: seatrial}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: closed-but-for-dns, namespace: seatrial}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  egress:
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
      ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: scheduler, namespace: seatrial}
spec:
  podSelector: {matchLabels: {app: scheduler}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {app: worker}}
        - podSelector: {matchLabels: {app: driver}}
      ports: [{port: 8786}]
---
# A worker samples through the driver, so it has no route to vLLM. Nothing connects to a worker.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: worker, namespace: seatrial}
spec:
  podSelector: {matchLabels: {app: worker}}
  policyTypes: [Egress]
  egress:
    - to: [{podSelector: {matchLabels: {app: scheduler}}}]
      ports: [{port: 8786}]
    - to: [{podSelector: {matchLabels: {app: driver}}}]
      ports: [{port: 8790}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: driver, namespace: seatrial}
spec:
  podSelector: {matchLabels: {app: driver}}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: worker}}}]
      ports: [{port: 8790}]
  egress:
    - to: [{podSelector: {matchLabels: {app: scheduler}}}]
      ports: [{port: 8786}]
    - to: [{podSelector: {matchLabels: {app: vllm}}}]
      ports: [{port: 8000}]
---
# torch's store and NCCL choose their own ports, and have no authentication.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: trainer, namespace: seatrial}
spec:
  podSelector: {matchLabels: {trains: "true"}}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{podSelector: {matchLabels: {trains: "true"}}}]
  egress:
    - to: [{podSelector: {matchLabels: {trains: "true"}}}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: vllm, namespace: seatrial}
spec:
  podSelector: {matchLabels: {app: vllm}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: driver}}}]
      ports: [{port: 8000}]
