# One training pod with its agent as a native sidecar (Kubernetes 1.29 or later).
# Saves in memory outlive the trainer's container and the agent's, and go to disk when the pod ends.
# Set the two images, the claim and the sizes; `flashckpt doctor` in the trainer checks the result.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 10
  template:
    metadata:
      labels:
        app.kubernetes.io/name: train
    spec:
      restartPolicy: OnFailure  # restarts the container in place, where its saves are
      terminationGracePeriodSeconds: 300  # for the trainer and then the agent together
      securityContext:
        runAsUser: 1000  # one user in both containers
        runAsGroup: 1000
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: flashckpt-agent
          image: flashckpt-agent:0.1.0
          restartPolicy: Always  # starts before the trainer and stops after it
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
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:  # the same paths as in the trainer
            - {name: flashckpt, mountPath: /flashckpt}
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: agent-tmp, mountPath: /tmp}  # the agent's own: msc:// uploads each rank's file from here
      containers:
        - name: trainer
          image: your-training-image:1.0
          command: [flashckpt, run, --standalone, --nproc-per-node=gpu, --max-restarts=3, --grace-period=240]
          args: [train.py, /checkpoints/gpt]
          env:  # while the agent is down the launcher starts a stand-in, which must find the same slots
            - {name: FLASHCKPT_RUNTIME_DIR, value: /flashckpt/run}
            - {name: FLASHCKPT_SHM_DIR, value: /flashckpt}
            - {name: FLASHCKPT_MEMORY_LIMIT, value: 60Gi}
          resources:
            limits: {nvidia.com/gpu: 8}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: flashckpt, mountPath: /flashckpt}
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: shm, mountPath: /dev/shm}  # for NCCL and the data loaders
      volumes:
        - name: agent-tmp
          emptyDir: {}
        - name: flashckpt
          emptyDir: {medium: Memory, sizeLimit: 61Gi}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
