# Dask's scheduler, and the workers that run agents and their sandboxes. They get the certificates, and no other secret.
apiVersion: v1
kind: Service
metadata: {name: scheduler}
spec:
  selector: {app: scheduler}
  ports: [{port: 8786}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: scheduler}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector: {matchLabels: {app: scheduler}}
  template:
    metadata: {labels: {app: scheduler}}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: seatrial
          command: [seatrial, scheduler, --host, $(POD_IP), --port, "8786", --certificates, /certificates]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: HOME, value: /scratch}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: certificates, mountPath: /certificates, readOnly: true}
            - {name: scratch, mountPath: /scratch}
      volumes:
        - {name: certificates, secret: {secretName: certificates, defaultMode: 288}}  # 0440
        - {name: scratch, emptyDir: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: worker}
spec:
  replicas: 32  # Times --slots, this is the most that rollout.concurrency can use.
  selector: {matchLabels: {app: worker}}
  template:
    metadata: {labels: {app: worker}}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pod gets a user namespace of its own, without which Kubernetes allows no unmasked /proc.
      hostUsers: false
      # The pod's first process then reaps the processes that ended sandboxes leave.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
      containers:
        - name: worker
          image: seatrial
          command: [seatrial, worker, "tls://scheduler:8786", --certificates, /certificates, --slots, "4"]
          env:
            - {name: HOME, value: /scratch}
            - {name: SEATRIAL_CACHE, value: /scratch/cache}
          # Memory is 2 GiB for the worker and for each slot. Disk is 10 GiB for each slot, and the cache of layers.
          resources:
            requests: {cpu: "2", memory: 10Gi, ephemeral-storage: 100Gi}
            limits: {memory: 10Gi, ephemeral-storage: 100Gi}
          # bubblewrap makes namespaces and mounts, which the default profiles forbid, and a /proc of its own, which
          # the kernel refuses while parts of the container's are masked. It needs no capability.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
            procMount: Unmasked
          volumeMounts:
            - {name: certificates, mountPath: /certificates, readOnly: true}
            - {name: scratch, mountPath: /scratch}
      volumes:
        - {name: certificates, secret: {secretName: certificates, defaultMode: 288}}  # 0440
        # The container's own file system is an overlay, on which sandboxes could have none.
        - {name: scratch, emptyDir: {}}
