# Check a node's GPUs. Name your image, apply this file, and read `kubectl logs -f gpu-test`. Then delete the pod.
apiVersion: v1
kind: Pod
metadata: {name: gpu-test}
spec:
  restartPolicy: Never
  containers:
    - name: test
      image: IMAGE
      command: [sh, -c, "nvidia-smi && rlk gpu-test; cat gpu-test.json"]
      resources: {limits: {nvidia.com/gpu: 8}}
      volumeMounts: [{name: shm, mountPath: /dev/shm}]
  volumes: [{name: shm, emptyDir: {medium: Memory}}]
