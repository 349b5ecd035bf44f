# One run. `kubectl delete -k` removes its pods, and leaves the run folder on the volume of setup.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: seatrial
resources: [trainer.yaml, vllm.yaml, workers.yaml]
images:
  - {name: seatrial, newName: YOUR-IMAGE-WITH-SEATRIAL}
  - {name: vllm, newName: YOUR-IMAGE-WITH-VLLM}
