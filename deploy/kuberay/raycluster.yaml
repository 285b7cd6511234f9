# A lasting cluster: a head with no GPU, one to eight nodes with any GPU, and up to eight with an H100.
# It needs KubeRay 1.6 or later.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tensorrelay-kernels
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 2Gi
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tensorrelay
spec:
  rayVersion: "2.61.0"
  # KubeRay makes a Secret with a random token, and gives it to every Ray container.
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    # The first version overlooks that a worker must not go on the head, and so may not grow for it.
    version: v2
    idleTimeoutSeconds: 300
  headGroupSpec:
    rayStartParams:
      # So that no worker is placed here. A job's driver needs neither a CPU of Ray's nor CuPy.
      num-cpus: "0"
      object-store-memory: "2147483648"
    template:
      spec:
        securityContext:
          runAsNonRoot: true
          fsGroup: 1000
          # By default every mount makes the files group-writable, and the cache does not trust such files.
          fsGroupChangePolicy: OnRootMismatch
        containers:
          - name: head
            image: tensorrelay:0.1.0-cpu
            resources:
              requests: {cpu: "2", memory: 12Gi}
              limits: {cpu: "2", memory: 12Gi}
            volumeMounts:
              - {name: shared-memory, mountPath: /dev/shm}
              # The head keeps every kernel that a worker uses, and serves it to later workers.
              - {name: kernel-cache, mountPath: /var/cache/tensorrelay}
        volumes:
          - name: shared-memory
            emptyDir: {medium: Memory, sizeLimit: 3Gi}
          - name: kernel-cache
            persistentVolumeClaim: {claimName: tensorrelay-kernels}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 1
      maxReplicas: 8
      rayStartParams: &gpu-start
        # It has to fit /dev/shm, which counts toward the memory limit.
        object-store-memory: "8589934592"
      template:
        spec: &gpu-pod
          securityContext:
            runAsNonRoot: true
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: tensorrelay:0.1.0-cuda
              # A worker listens on one of these. A NetworkPolicy must let the cluster's other pods reach them.
              env:
                - {name: TENSORRELAY_PORTS, value: 20000-20099}
              resources:
                requests: {cpu: "4", memory: 32Gi, nvidia.com/gpu: 1}
                limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: 1}
              # No volume for the cache: it would hide the kernels in the image.
              volumeMounts:
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 10Gi}
    # For accelerator_type="H100". The autoscaler knows a pod's type of GPU only if its group declares it, so
    # give each type that you ask for a group like this. It has no pod until an executor asks.
    - groupName: h100
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      resources: {"accelerator_type:H100": "1"}
      rayStartParams: *gpu-start
      template:
        spec:
          <<: *gpu-pod
          # NVIDIA's GPU Operator sets this label. On GKE use cloud.google.com/gke-accelerator.
          nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
