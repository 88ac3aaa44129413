# A node in each vLLM pod, which changes its weights in place. The pod is ready while it serves a
# version. The two containers share a user, the state folder and, as all in a pod do, a network.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollout
spec:
  replicas: 2
  selector:
    matchLabels: {app: rollout}
  template:
    metadata:
      labels: {app: rollout}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsUser: 10001, fsGroup: 10001, runAsNonRoot: true}
      containers:
        - name: vllm
          image: vllm-with-pulsecast:0.3.0
          command: [vllm, serve]
          args: [YOUR_BASE_MODEL, --served-model-name=policy, --port=8000]
          env:
            - {name: VLLM_SERVER_DEV_MODE, value: "1"}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: shm, mountPath: /dev/shm}
        - name: pulsecast
          image: pulsecast:0.3.0
          args:
            - node
            - --bootstrap=/secrets/invite
            - --dir=/state
            - --vllm=http://127.0.0.1:8000
            - --listen=/ip4/0.0.0.0/tcp/4100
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
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          resources:
            requests: {cpu: "4", memory: 32Gi} # two models, while a snapshot replaces the first
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: invite, mountPath: /secrets, readOnly: true}
      volumes:
        - name: state
          emptyDir: {}
        - name: shm # for vLLM's own processes; the node's shared memory counts as its own memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: invite
          secret:
            secretName: pulsecast-invite
            defaultMode: 288 # 0440
---
# Development mode's routes load weights with no key, so only the trainer may reach vLLM.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rollout
spec:
  podSelector:
    matchLabels: {app: rollout}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: swarm}, {port: metrics}]
    - ports: [{port: http}]
      from:
        - podSelector:
            matchLabels: {app: trainer}
