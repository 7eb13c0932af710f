# Three independent queues behind one Service. They share nothing: each replica has its own volumes.
# Before applying, set the image, the relay and the pod network, and create the Secret (docs/deploy.md).
apiVersion: v1
kind: ConfigMap
metadata:
  name: mailqueued
data:
  mailqueued.toml: |
    [queue]
    path = "/var/lib/mailqueued/queue.db"

    [ingress]
    listen = ["0.0.0.0:2525"]
    # Your cluster's pod network. The NetworkPolicy narrows it to the pods that may send.
    allow_networks = ["10.244.0.0/16", "127.0.0.0/8"]

    [metrics]
    listen = "0.0.0.0:9625"

    [[relay]]
    host = "smtp.example.com"
    port = 587
    username = "server@example.com"
    password_file = "/etc/mailqueued/relay-password"
    # For each replica, as is rate.
    connections = 3
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: mailqueued
spec:
  replicas: 3
  serviceName: mailqueued-pods
  podManagementPolicy: Parallel
  # A volume may still hold mail after its replica has gone.
  persistentVolumeClaimRetentionPolicy:
    whenDeleted: Retain
    whenScaled: Retain
  selector:
    matchLabels:
      app.kubernetes.io/name: mailqueued
  template:
    metadata:
      labels:
        app.kubernetes.io/name: mailqueued
    spec:
      # Longer than the preStop pause and the 30 s drain together.
      terminationGracePeriodSeconds: 60
      # Service links would add variables such as MAILQUEUED_SERVICE_HOST, which look like settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10025
        runAsGroup: 10025
        fsGroup: 10025
        # Otherwise every start would open the daemon's private files to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: mailqueued
      containers:
        - name: mailqueued
          # Built from deploy/docker/Dockerfile and pushed to your own registry.
          image: registry.example.com/mailqueued:latest
          ports:
            - name: smtp
              containerPort: 2525
            - name: metrics
              containerPort: 9625
          # /healthz ignores the relay, so replicas keep accepting mail during an outage.
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Keep accepting until the Service has stopped sending connections here.
            preStop:
              exec:
                command: [sleep, "10"]
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: queue, mountPath: /var/lib/mailqueued}
            - {name: private, mountPath: /var/lib/mailqueued-private}
            - {name: config, mountPath: /etc/mailqueued.toml, subPath: mailqueued.toml, readOnly: true}
            - {name: secrets, mountPath: /etc/mailqueued, readOnly: true}
      volumes:
        - name: config
          configMap:
            name: mailqueued
        - name: secrets
          secret:
            secretName: mailqueued
  volumeClaimTemplates:
    # Block storage only: SQLite's write-ahead log does not work on a network file system.
    - metadata:
        name: queue
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 5Gi
    # Rotated OAuth tokens: a few kilobytes, but many storage classes give no less than this.
    - metadata:
        name: private
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 1Gi
---
# Apps send to mailqueued:25.
apiVersion: v1
kind: Service
metadata:
  name: mailqueued
spec:
  selector:
    app.kubernetes.io/name: mailqueued
  ports:
    - {name: smtp, port: 25, targetPort: smtp}
---
# Gives each replica a lasting name to be scraped by, such as mailqueued-0.mailqueued-pods:9625.
apiVersion: v1
kind: Service
metadata:
  name: mailqueued-pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: mailqueued
  ports:
    - {name: metrics, port: 9625, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: mailqueued
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: mailqueued
---
# Only pods in this namespace with the label mailqueued-client: "true" may send. Any pod may read the metrics.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mailqueued
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: mailqueued
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              mailqueued-client: "true"
      ports:
        - port: smtp
    - ports:
        - port: metrics
