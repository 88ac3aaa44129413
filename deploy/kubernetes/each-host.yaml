# One node on each host, which keeps /var/lib/pulsecast/current there for any pod to mount.
# To `attach` instead, both this and the engine need `hostNetwork: true` and the same user.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: pulsecast-node
spec:
  selector:
    matchLabels: {app: pulsecast-node}
  template:
    metadata:
      labels: {app: pulsecast-node}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsUser: 10001, fsGroup: 10001, runAsNonRoot: true}
      nodeSelector: {pulsecast: "true"} # kubectl label node HOST pulsecast=true
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      initContainers:
        - name: own-the-folder # fsGroup does not apply to a hostPath
          image: pulsecast:0.3.0
          command: [chown, "10001", /state]
          securityContext: {runAsUser: 0, runAsNonRoot: false}
          volumeMounts:
            - {name: state, mountPath: /state}
      containers:
        - name: pulsecast
          image: pulsecast:0.3.0
          args:
            - node
            - --bootstrap=/secrets/invite
            - --dir=/state
            - --dir-mode=755 # whoever can mount the host path may read the weights
            - --listen=/ip4/0.0.0.0/tcp/4100
            - --http=0.0.0.0:9100
            - --log=json
          env:
            - name: PULSECAST_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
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
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          resources:
            requests: {cpu: "4", memory: 1Gi}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: invite, mountPath: /secrets, readOnly: true}
      volumes:
        - name: state
          hostPath: {path: /var/lib/pulsecast, type: DirectoryOrCreate}
        - name: invite
          secret:
            secretName: pulsecast-invite
            defaultMode: 288 # 0440
