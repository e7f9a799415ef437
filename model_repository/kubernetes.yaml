# Needs the image in a registry of yours, and a volume claim `abn-models` that holds an exported repository.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: abn-serve
spec:
  selector:
    matchLabels: {app: abn-serve}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: abn-serve}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: triton
          image: abn-serve:0.2.0
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources:
            requests: {cpu: "2", memory: 8Gi, nvidia.com/gpu: 1}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          # The first start builds the plans, so it gets 30 minutes.
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            timeoutSeconds: 5
          # Triton stays `live` with a dead model. abn-serve restarts it then, and gets two minutes before the pod goes.
          livenessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            timeoutSeconds: 5
            periodSeconds: 10
            failureThreshold: 12
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: abn-models, readOnly: true}
        - {name: cache, emptyDir: {}}
        - {name: scratch, emptyDir: {}}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: abn-serve
spec:
  type: ClusterIP
  selector: {app: abn-serve}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
---
# abn_queue_seconds comes from a Prometheus Adapter rule; docs/operating.md gives it.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: abn-serve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: abn-serve}
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: Pods
      pods:
        metric: {name: abn_queue_seconds}
        target: {type: AverageValue, averageValue: 100m}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 600}
---
# Needs a secret `abn-api` with the key `token`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: abn-api
spec:
  selector:
    matchLabels: {app: abn-api}
  template:
    metadata:
      labels: {app: abn-api}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: api
          image: abn-serve:0.2.0
          command: [abn-client, api, --url, "abn-serve:8001", --host, 0.0.0.0, --max-upload, "2048", --max-queue, "16"]
          env:
            - name: ABN_API_TOKEN
              valueFrom:
                secretKeyRef: {name: abn-api, key: token}
            - {name: ABN_CORES, value: "2"} # three videos at once, so 19 uploads at most
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: "2", memory: 1Gi, ephemeral-storage: 40Gi}
            limits: {memory: 4Gi}
          # Not /ready: callers must still reach their jobs while Triton restarts.
          readinessProbe:
            httpGet: {path: /health, port: http}
          livenessProbe:
            httpGet: {path: /health, port: http}
            initialDelaySeconds: 30
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: uploads, mountPath: /tmp}
      volumes:
        - {name: uploads, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: abn-api
spec:
  type: ClusterIP
  sessionAffinity: ClientIP # a job is known only to the pod that took it
  selector: {app: abn-api}
  ports:
    - {name: http, port: 8080, targetPort: http}
