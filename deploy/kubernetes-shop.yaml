# The shop API, in front of kubernetes.yaml's TF Serving. Set the image, and a volume claim that holds
# facetrec.yaml, its files and its root. docs/deployment.md has the command that makes the secret.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: facetrec-shop
spec:
  # More than one, or a rolling update, needs `shop.redis` in the config.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: facetrec-shop}
  template:
    metadata:
      labels: {app: facetrec-shop}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
        prometheus.io/path: /metrics
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: shop
          image: registry.example.com/facetrec:0.1.0
          args: [serve, facetrec.yaml, --host=0.0.0.0, --shop-port=8080, "--model-url=http://facetrec:8501"]
          env:
            - {name: HOME, value: /tmp}
            - name: FACETREC_API_KEY
              valueFrom: {secretKeyRef: {name: facetrec-shop, key: api-key}}
            - name: REDIS_URL
              valueFrom: {secretKeyRef: {name: facetrec-shop, key: redis-url, optional: true}}
          ports:
            - {name: http, containerPort: 8080}
          # It responds once the histories are loaded, and stays ready while the model is down.
          readinessProbe:
            httpGet: {path: /health, port: http}
          # Loading an export holds it in memory.
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shop, mountPath: /shop}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: shop
          persistentVolumeClaim: {claimName: facetrec-shop}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: facetrec-shop
spec:
  selector: {app: facetrec-shop}
  ports:
    - {name: http, port: 8080}
