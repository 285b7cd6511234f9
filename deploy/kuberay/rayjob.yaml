# One job on a cluster of its own, which then goes. The kernels' volume stays. It needs KubeRay 1.6 or later.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tensorrelay-search-kernels
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 2Gi
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tensorrelay-search
spec:
  entrypoint: tensorrelay run search --workers 2 --device cuda
  activeDeadlineSeconds: 3600
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    # KubeRay makes a Secret with a random token, and gives it to every Ray container.
    authOptions:
      mode: token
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
              persistentVolumeClaim: {claimName: tensorrelay-search-kernels}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          # It has to fit /dev/shm, which counts toward the memory limit.
          object-store-memory: "8589934592"
        template:
          spec:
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
