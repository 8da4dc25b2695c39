# One pod with two GPUs. For NVIDIA's, write nvidia.com/gpu in place of amd.com/gpu.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inspan
spec:
  replicas: 1
  progressDeadlineSeconds: 3600 # a first start downloads the model
  strategy:
    type: Recreate # a second pod would wait for the GPUs that the first one holds
  selector:
    matchLabels: {app: inspan}
  template:
    metadata:
      labels: {app: inspan}
    spec:
      terminationGracePeriodSeconds: 40 # longer than --shutdown-timeout
      containers:
        - name: inspan
          image: inspan:0.1.0
          args: [Qwen/Qwen3-8B, --tensor-parallel-size, "2"]
          envFrom:
            - secretRef: {name: inspan, optional: true} # HF_TOKEN and VLLM_API_KEY
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {amd.com/gpu: 2}
          # /live answers through a download, a load and a recovery, so none of them is cut short.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          # The pod stays in the Service for a minute of recovery, in which new requests wait.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 35
            failureThreshold: 6
          volumeMounts:
            - {name: cache, mountPath: /root/.cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: inspan-cache}
        - name: shm # the default of 64 MB is too small for NCCL and RCCL
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: inspan-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: inspan
spec:
  selector: {app: inspan}
  ports:
    - {name: http, port: 8000, targetPort: http}
