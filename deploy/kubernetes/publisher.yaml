# Publishes what a trainer writes to the claim `checkpoints`. Make the two Secrets first:
#   pulsecast init --dir keys --announce /dns/pulsecast-publisher/tcp/4100
#   kubectl create secret generic pulsecast-key --from-file=keys/key
#   kubectl create secret generic pulsecast-invite --from-file=keys/invite
# For workers outside this namespace, announce an address that they can reach instead.
apiVersion: v1
kind: Service
metadata:
  name: pulsecast-publisher
spec:
  clusterIP: None
  selector: {app: pulsecast-publisher}
  ports:
    - {name: swarm, port: 4100}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pulsecast-publisher
spec:
  serviceName: pulsecast-publisher
  replicas: 1 # a swarm has one publisher
  selector:
    matchLabels: {app: pulsecast-publisher}
  template:
    metadata:
      labels: {app: pulsecast-publisher}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsUser: 10001, fsGroup: 10001, runAsNonRoot: true}
      containers:
        - name: pulsecast
          image: pulsecast:0.3.0
          args:
            - publish
            - /checkpoints
            - --dir=/state
            - --key-file=/secrets/key
            - --listen=/ip4/0.0.0.0/tcp/4100
            - --announce=/dns/pulsecast-publisher/tcp/4100
            - --http=0.0.0.0:9100
            - --log=json
          ports:
            - {name: swarm, containerPort: 4100}
            - {name: metrics, containerPort: 9100}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 300 # a restart reads all that is stored
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "4", memory: 1Gi}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: checkpoints, mountPath: /checkpoints, readOnly: true}
            - {name: key, mountPath: /secrets, readOnly: true}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints, readOnly: true}
        - name: key
          secret:
            secretName: pulsecast-key
            defaultMode: 288 # 0440
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi} # four models
