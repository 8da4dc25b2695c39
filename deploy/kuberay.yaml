# Two pods with one GPU each, under the KubeRay operator 1.2 or newer.
# For NVIDIA's GPUs, write nvidia.com/gpu in place of amd.com/gpu.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: inspan-ray
  annotations:
    ray.io/overwrite-container-cmd: "true"
spec:
  headGroupSpec:
    rayStartParams: {num-gpus: "1", disable-usage-stats: "true"}
    template:
      spec:
        terminationGracePeriodSeconds: 40 # longer than --shutdown-timeout
        containers:
          - name: inspan
            image: inspan:0.1.0
            # Inspan runs beside a Ray node, and does not wait for GPUs that have yet to join.
            command: [bash, -c]
            args:
              - |
                ulimit -n 65536
                eval "$KUBERAY_GEN_RAY_START_CMD" &
                joined='import ray; ray.init("auto"); exit(ray.cluster_resources().get("GPU", 0) < 2)'
                until python3 -c "$joined" 2>/dev/null; do echo "Waiting for 2 GPUs."; sleep 5; done
                exec inspan serve Qwen/Qwen3-8B --tensor-parallel-size 2 --distributed-executor-backend ray
            envFrom:
              - secretRef: {name: inspan, optional: true} # HF_TOKEN and VLLM_API_KEY
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: http, containerPort: 8000}
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {amd.com/gpu: 1}
            securityContext:
              capabilities: {add: [IPC_LOCK]} # RDMA locks memory, and a pod has no ulimit
            startupProbe: # half an hour for the other pod to join
              httpGet: {path: /live, port: http}
              periodSeconds: 5
              failureThreshold: 360
            livenessProbe:
              httpGet: {path: /live, port: http}
              periodSeconds: 10
              timeoutSeconds: 10
              failureThreshold: 6
            readinessProbe:
              httpGet: {path: /health, port: http}
              periodSeconds: 10
              timeoutSeconds: 35
              failureThreshold: 6
            volumeMounts:
              - {name: cache, mountPath: /root/.cache}
        volumes:
          - {name: cache, emptyDir: {}}
  workerGroupSpecs:
    - groupName: gpus
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: {num-gpus: "1"}
      template:
        spec:
          containers:
            - name: ray
              image: inspan:0.1.0
              command: [bash, -c]
              args: ['ulimit -n 65536; eval "$KUBERAY_GEN_RAY_START_CMD"']
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {amd.com/gpu: 1}
              securityContext:
                capabilities: {add: [IPC_LOCK]}
              # KubeRay's own probes ask Ray's dashboard agent, which the image does not have.
              readinessProbe:
                exec: {command: [pgrep, -x, raylet]}
              livenessProbe:
                exec: {command: [pgrep, -x, raylet]}
                failureThreshold: 12
              volumeMounts:
                - {name: cache, mountPath: /root/.cache}
          volumes:
            - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: inspan-ray
spec:
  selector: {ray.io/cluster: inspan-ray, ray.io/node-type: head}
  ports:
    - {name: http, port: 8000, targetPort: http}
