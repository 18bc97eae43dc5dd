# One agent on each labelled node, for the training pods of one user. Saves in memory outlive those pods.
#   kubectl label node NODE flashckpt=enabled
# Every pod that mounts the host folder as this user can read all saves in it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: flashckpt-agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: flashckpt-agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: flashckpt-agent
    spec:
      nodeSelector: {flashckpt: enabled}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 300  # time to write the newest save of every run
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: own-the-folder  # the kubelet creates it as root
          image: flashckpt-agent:0.1.0
          command: [chown, "1000:1000", /flashckpt]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: flashckpt, mountPath: /flashckpt}
      containers:
        - name: flashckpt-agent
          image: flashckpt-agent:0.1.0
          command: [flashckpt, agent, --take-over, --metrics, "0.0.0.0:9464"]
          env:
            - {name: FLASHCKPT_RUNTIME_DIR, value: /flashckpt/run}
            - {name: FLASHCKPT_SHM_DIR, value: /flashckpt}
            - {name: FLASHCKPT_MEMORY_LIMIT, value: 60Gi}
          ports:
            - {name: metrics, containerPort: 9464}
          startupProbe:
            exec: {command: [flashckpt, status]}
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 60
          livenessProbe:
            exec: {command: [flashckpt, status]}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 4
          resources:  # the slots are charged to this container, which allocates them
            requests: {cpu: "2", memory: 62Gi}
            limits: {memory: 62Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:  # the same paths as in the trainers
            - {name: flashckpt, mountPath: /flashckpt}
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: agent-tmp, mountPath: /tmp}  # the agent's own: msc:// uploads each rank's file from here
      volumes:
        - name: agent-tmp
          emptyDir: {}
        - name: flashckpt
          hostPath: {path: /dev/shm/flashckpt-1000, type: DirectoryOrCreate}
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}  # ReadWriteMany
