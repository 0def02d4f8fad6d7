{{- if .Values.crd.install }}
# Made by `python -m epd_operator.crd` from the models in operator/epd_operator/spec. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: epdclusters.epd.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: epd.dev
  scope: Namespaced
  names:
    kind: EPDCluster
    plural: epdclusters
    singular: epdcluster
    shortNames:
    - epd
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Model
      type: string
      jsonPath: .spec.model.name
    - name: Topology
      type: string
      jsonPath: .status.topology
    - name: Pods
      type: string
      jsonPath: .status.pods
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Endpoint
      type: string
      jsonPath: .status.endpoint
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: Serves one multimodal model from pools of vLLM engines behind one OpenAI endpoint.
        required:
        - spec
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$')
          message: metadata.name must be at most 40 lower-case letters, digits and dashes, starting with a letter and not
            ending in a dash
        properties:
          apiVersion:
            type: string
            description: epd.dev/v1alpha1
          kind:
            type: string
            description: EPDCluster
          metadata:
            type: object
          spec:
            description: The model, and the pools that serve it.
            required:
            - model
            - decode
            type: object
            properties:
              model:
                description: The model that every pool serves.
                required:
                - name
                type: object
                properties:
                  name:
                    description: A Hugging Face model id, or the absolute path of a model in the pod.
                    type: string
                  revision:
                    description: The commit, tag or branch of a hub model. Only a full commit hash cannot move.
                    type: string
                  servedNames:
                    description: 'What clients put in a request''s model field. Left out: the model''s name.'
                    items:
                      type: string
                    type: array
                  dtype:
                    description: 'The type of weights and activations. Default: auto.'
                    enum:
                    - auto
                    - bfloat16
                    - float16
                    - half
                    - float32
                    - float
                    type: string
                  maxModelLen:
                    description: 'The most tokens in a prompt and its answer together. Left out: the model''s own limit.'
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  tokenSecretRef:
                    description: The Secret that holds a Hugging Face token, for gated and private models.
                    required:
                    - name
                    - key
                    type: object
                    properties:
                      name:
                        description: The object's name, in the resource's namespace.
                        maxLength: 253
                        type: string
                      key:
                        description: The key within it.
                        type: string
                  volume:
                    description: 'Storage for weights and vLLM''s compile cache, mounted at /models. Left out: each new pod
                      downloads the model.'
                    type: object
                    properties:
                      claimName:
                        description: A PersistentVolumeClaim that every engine pod can mount at once.
                        maxLength: 253
                        type: string
                      hostPath:
                        description: A folder that exists on every node. The restricted Pod Security Standard forbids this.
                        type: string
              engine:
                description: Settings for the engines of every pool.
                type: object
                properties:
                  accelerator:
                    description: 'The hardware, which decides the default image and the resource that each rank asks for.
                      Default: nvidia.'
                    enum:
                    - nvidia
                    - cpu
                    type: string
                  image:
                    description: 'A vLLM image. Left out: the stock image for the accelerator.'
                    type: string
                  args:
                    description: More flags for vllm serve, one argument an item. They reach vLLM exactly as written.
                    items:
                      type: string
                    type: array
                  env:
                    description: More environment variables.
                    items:
                      required:
                      - name
                      type: object
                      properties:
                        name:
                          description: The variable's name.
                          type: string
                        value:
                          description: 'Its value, exactly as written: $(NAME) is not expanded.'
                          type: string
                        valueFrom:
                          description: Where its value comes from, instead of value.
                          type: object
                          properties:
                            secretKeyRef:
                              description: A key of a Secret.
                              required:
                              - name
                              - key
                              type: object
                              properties:
                                name:
                                  description: The object's name, in the resource's namespace.
                                  maxLength: 253
                                  type: string
                                key:
                                  description: The key within it.
                                  type: string
                                optional:
                                  description: Whether the pod may start without the object or the key.
                                  type: boolean
                            configMapKeyRef:
                              description: A key of a ConfigMap.
                              required:
                              - name
                              - key
                              type: object
                              properties:
                                name:
                                  description: The object's name, in the resource's namespace.
                                  maxLength: 253
                                  type: string
                                key:
                                  description: The key within it.
                                  type: string
                                optional:
                                  description: Whether the pod may start without the object or the key.
                                  type: boolean
                            fieldRef:
                              description: A field of the pod.
                              required:
                              - fieldPath
                              type: object
                              properties:
                                fieldPath:
                                  description: A field of the pod, such as metadata.name.
                                  type: string
                                apiVersion:
                                  description: The version of the schema that the path is written for.
                                  type: string
                    type: array
                  podTemplate:
                    description: A pod's metadata and spec, merged over every engine pod, lists by name. The engine's container
                      is vllm.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  startupTimeout:
                    description: 'How long an engine may take to download and load the model before it is restarted. Default:
                      30m.'
                    exclusiveMinimum: true
                    minimum: 0
                    pattern: ^(?:(?:([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ms|us|ns|h|m|s))+|[0-9]+(?:\.[0-9]*)?|\.[0-9]+)$
                    x-kubernetes-preserve-unknown-fields: true
              encoder:
                description: 'The pool that turns media into embeddings; {} gives the defaults. Left out: the engines that
                  prefill do it.'
                nullable: true
                type: object
                properties:
                  replicas:
                    description: 'How many pods. Left out: starts at 1, then belongs to whoever scales the Deployment.'
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  parallelism:
                    description: How each pod divides the model among its accelerators.
                    type: object
                    properties:
                      tensor:
                        description: 'How many ranks share each layer. Default: 1.'
                        maximum: 256
                        minimum: 1
                        type: integer
                      data:
                        description: 'How many copies of the model run in each pod. Default: 1.'
                        maximum: 256
                        minimum: 1
                        type: integer
                      pipeline:
                        description: 'How many stages the layers are divided into. Default: 1.'
                        maximum: 256
                        minimum: 1
                        type: integer
                  resources:
                    description: The engine container's resources. One accelerator for each rank is added to them.
                    type: object
                    properties:
                      requests:
                        additionalProperties:
                          minimum: 0
                          pattern: ^\+?([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:([KMGTPE]i|[numkMGTPE])|[eE]([-+]?[0-9]{1,2}))?$
                          x-kubernetes-preserve-unknown-fields: true
                        description: What the scheduler reserves for the container.
                        type: object
                      limits:
                        additionalProperties:
                          minimum: 0
                          pattern: ^\+?([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:([KMGTPE]i|[numkMGTPE])|[eE]([-+]?[0-9]{1,2}))?$
                          x-kubernetes-preserve-unknown-fields: true
                        description: The most that the container may use.
                        type: object
                  args:
                    description: Flags for this pool only. They come after engine.args, and so override them.
                    items:
                      type: string
                    type: array
                  env:
                    description: Variables for this pool only. They override those of the same name in engine.env.
                    items:
                      required:
                      - name
                      type: object
                      properties:
                        name:
                          description: The variable's name.
                          type: string
                        value:
                          description: 'Its value, exactly as written: $(NAME) is not expanded.'
                          type: string
                        valueFrom:
                          description: Where its value comes from, instead of value.
                          type: object
                          properties:
                            secretKeyRef:
                              description: A key of a Secret.
                              required:
                              - name
                              - key
                              type: object
                              properties:
                                name:
                                  description: The object's name, in the resource's namespace.
                                  maxLength: 253
                                  type: string
                                key:
                                  description: The key within it.
                                  type: string
                                optional:
                                  description: Whether the pod may start without the object or the key.
                                  type: boolean
                            configMapKeyRef:
                              description: A key of a ConfigMap.
                              required:
                              - name
                              - key
                              type: object
                              properties:
                                name:
                                  description: The object's name, in the resource's namespace.
                                  maxLength: 253
                                  type: string
                                key:
                                  description: The key within it.
                                  type: string
                                optional:
                                  description: Whether the pod may start without the object or the key.
                                  type: boolean
                            fieldRef:
                              description: A field of the pod.
                              required:
                              - fieldPath
                              type: object
                              properties:
                                fieldPath:
                                  description: A field of the pod, such as metadata.name.
                                  type: string
                                apiVersion:
                                  description: The version of the schema that the path is written for.
                                  type: string
                    type: array
                  podTemplate:
                    description: A pod's metadata and spec for this pool only, merged over engine.podTemplate.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
              prefill:
                description: 'The pool that computes prompts; {} gives the defaults. Left out: the decode pool does it.'
                nullable: true
                type: object
                properties:
                  replicas:
                    description: 'How many pods. Left out: starts at 1, then belongs to whoever scales the Deployment.'
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  parallelism:
                    description: How each pod divides the model among its accelerators.
                    type: object
                    properties:
                      tensor:
                        description: 'How many ranks share each layer. Default: 1.'
                        maximum: 256
                        minimum: 1
                        type: integer
                      data:
                        description: 'How many copies of the model run in each pod. Default: 1.'
                        maximum: 256
                        minimum: 1
                        type: integer
                      pipeline:
                        description: 'How many stages the layers are divided into. Default: 1.'
                        maximum: 256
                        minimum: 1
                        type: integer
                  resources:
                    description: The engine container's resources. One accelerator for each rank is added to them.
                    type: object
                    properties:
                      requests:
                        additionalProperties:
                          minimum: 0
                          pattern: ^\+?([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:([KMGTPE]i|[numkMGTPE])|[eE]([-+]?[0-9]{1,2}))?$
                          x-kubernetes-preserve-unknown-fields: true
                        description: What the scheduler reserves for the container.
                        type: object
                      limits:
                        additionalProperties:
                          minimum: 0
                          pattern: ^\+?([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:([KMGTPE]i|[numkMGTPE])|[eE]([-+]?[0-9]{1,2}))?$
                          x-kubernetes-preserve-unknown-fields: true
                        description: The most that the container may use.
                        type: object
                  args:
                    description: Flags for this pool only. They come after engine.args, and so override them.
                    items:
                      type: string
                    type: array
                  env:
                    description: Variables for this pool only. They override those of the same name in engine.env.
                    items:
                      required:
                      - name
                      type: object
                      properties:
                        name:
                          description: The variable's name.
                          type: string
                        value:
                          description: 'Its value, exactly as written: $(NAME) is not expanded.'
                          type: string
                        valueFrom:
                          description: Where its value comes from, instead of value.
                          type: object
                          properties:
                            secretKeyRef:
                              description: A key of a Secret.
                              required:
                              - name
                              - key
                              type: object
                              properties:
                                name:
                                  description: The object's name, in the resource's namespace.
                                  maxLength: 253
                                  type: string
                                key:
                                  description: The key within it.
                                  type: string
                                optional:
                                  description: Whether the pod may start without the object or the key.
                                  type: boolean
                            configMapKeyRef:
                              description: A key of a ConfigMap.
                              required:
                              - name
                              - key
                              type: object
                              properties:
                                name:
                                  description: The object's name, in the resource's namespace.
                                  maxLength: 253
                                  type: string
                                key:
                                  description: The key within it.
                                  type: string
                                optional:
                                  description: Whether the pod may start without the object or the key.
                                  type: boolean
                            fieldRef:
                              description: A field of the pod.
                              required:
                              - fieldPath
                              type: object
                              properties:
                                fieldPath:
                                  description: A field of the pod, such as metadata.name.
                                  type: string
                                apiVersion:
                                  description: The version of the schema that the path is written for.
                                  type: string
                    type: array
                  podTemplate:
                    description: A pod's metadata and spec for this pool only, merged over engine.podTemplate.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
              decode:
                description: The pool that writes answers; {} gives the defaults.
                type: object
                properties:
                  replicas:
                    description: 'How many pods. Left out: starts at 1, then belongs to whoever scales the Deployment.'
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  parallelism:
                    description: How each pod divides the model among its accelerators.
                    type: object
                    properties:
                      tensor:
                        description: 'How many ranks share each layer. Default: 1.'
                        maximum: 256
                        minimum: 1
                        type: integer
                      data:
                        description: 'How many copies of the model run in each pod. Default: 1.'
                        maximum: 256
                        minimum: 1
                        type: integer
                      pipeline:
                        description: 'How many stages the layers are divided into. Default: 1.'
                        maximum: 256
                        minimum: 1
                        type: integer
                  resources:
                    description: The engine container's resources. One accelerator for each rank is added to them.
                    type: object
                    properties:
                      requests:
                        additionalProperties:
                          minimum: 0
                          pattern: ^\+?([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:([KMGTPE]i|[numkMGTPE])|[eE]([-+]?[0-9]{1,2}))?$
                          x-kubernetes-preserve-unknown-fields: true
                        description: What the scheduler reserves for the container.
                        type: object
                      limits:
                        additionalProperties:
                          minimum: 0
                          pattern: ^\+?([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:([KMGTPE]i|[numkMGTPE])|[eE]([-+]?[0-9]{1,2}))?$
                          x-kubernetes-preserve-unknown-fields: true
                        description: The most that the container may use.
                        type: object
                  args:
                    description: Flags for this pool only. They come after engine.args, and so override them.
                    items:
                      type: string
                    type: array
                  env:
                    description: Variables for this pool only. They override those of the same name in engine.env.
                    items:
                      required:
                      - name
                      type: object
                      properties:
                        name:
                          description: The variable's name.
                          type: string
                        value:
                          description: 'Its value, exactly as written: $(NAME) is not expanded.'
                          type: string
                        valueFrom:
                          description: Where its value comes from, instead of value.
                          type: object
                          properties:
                            secretKeyRef:
                              description: A key of a Secret.
                              required:
                              - name
                              - key
                              type: object
                              properties:
                                name:
                                  description: The object's name, in the resource's namespace.
                                  maxLength: 253
                                  type: string
                                key:
                                  description: The key within it.
                                  type: string
                                optional:
                                  description: Whether the pod may start without the object or the key.
                                  type: boolean
                            configMapKeyRef:
                              description: A key of a ConfigMap.
                              required:
                              - name
                              - key
                              type: object
                              properties:
                                name:
                                  description: The object's name, in the resource's namespace.
                                  maxLength: 253
                                  type: string
                                key:
                                  description: The key within it.
                                  type: string
                                optional:
                                  description: Whether the pod may start without the object or the key.
                                  type: boolean
                            fieldRef:
                              description: A field of the pod.
                              required:
                              - fieldPath
                              type: object
                              properties:
                                fieldPath:
                                  description: A field of the pod, such as metadata.name.
                                  type: string
                                apiVersion:
                                  description: The version of the schema that the path is written for.
                                  type: string
                    type: array
                  podTemplate:
                    description: A pod's metadata and spec for this pool only, merged over engine.podTemplate.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
              encoderCache:
                description: How embeddings move from encoders to the other pools.
                type: object
                properties:
                  port:
                    description: 'The first of the two ports that an encoder listens on. Default: 14579.'
                    maximum: 65535
                    minimum: 1
                    type: integer
                  bufferSize:
                    description: 'The most host memory that each rank holds in embeddings. Default: 1Gi.'
                    minimum: 1
                    pattern: ^\+?([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:([KMGTPE]i|[numkMGTPE])|[eE]([-+]?[0-9]{1,2}))?$
                    x-kubernetes-int-or-string: true
                  controlTimeout:
                    description: 'How long a peer has to connect and prove the key, and to take a message about a lease. Default:
                      30s.'
                    exclusiveMinimum: true
                    minimum: 0
                    pattern: ^(?:(?:([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ms|us|ns|h|m|s))+|[0-9]+(?:\.[0-9]*)?|\.[0-9]+)$
                    x-kubernetes-preserve-unknown-fields: true
                  transferTimeout:
                    description: 'How long one transfer of embeddings may take. Default: 1m.'
                    exclusiveMinimum: true
                    minimum: 0
                    pattern: ^(?:(?:([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ms|us|ns|h|m|s))+|[0-9]+(?:\.[0-9]*)?|\.[0-9]+)$
                    x-kubernetes-preserve-unknown-fields: true
                  leaseTimeout:
                    description: 'How long an encoder keeps embeddings that nobody has read. Longer than transferTimeout.
                      Default: 5m.'
                    exclusiveMinimum: true
                    minimum: 0
                    pattern: ^(?:(?:([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ms|us|ns|h|m|s))+|[0-9]+(?:\.[0-9]*)?|\.[0-9]+)$
                    x-kubernetes-preserve-unknown-fields: true
              kvCache:
                description: How KV cache moves from prefill to decode.
                type: object
                properties:
                  port:
                    description: 'The first port that a prefill engine listens on. Each of its ranks takes two. Default: 5600.'
                    maximum: 65535
                    minimum: 1
                    type: integer
                  bufferSize:
                    description: 'The most host memory that each rank uses to stage pages between the accelerator and the
                      network. Default: 1Gi.'
                    minimum: 1
                    pattern: ^\+?([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:([KMGTPE]i|[numkMGTPE])|[eE]([-+]?[0-9]{1,2}))?$
                    x-kubernetes-int-or-string: true
                  controlTimeout:
                    description: 'How long a peer has to connect and prove the key, and to take a message about a lease. Default:
                      30s.'
                    exclusiveMinimum: true
                    minimum: 0
                    pattern: ^(?:(?:([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ms|us|ns|h|m|s))+|[0-9]+(?:\.[0-9]*)?|\.[0-9]+)$
                    x-kubernetes-preserve-unknown-fields: true
                  transferTimeout:
                    description: 'How long one request''s transfer may take before decode computes the prompt itself. Default:
                      1m.'
                    exclusiveMinimum: true
                    minimum: 0
                    pattern: ^(?:(?:([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ms|us|ns|h|m|s))+|[0-9]+(?:\.[0-9]*)?|\.[0-9]+)$
                    x-kubernetes-preserve-unknown-fields: true
                  leaseTimeout:
                    description: 'How long prefill keeps pages that nobody has read. Longer than transferTimeout. Default:
                      2m.'
                    exclusiveMinimum: true
                    minimum: 0
                    pattern: ^(?:(?:([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ms|us|ns|h|m|s))+|[0-9]+(?:\.[0-9]*)?|\.[0-9]+)$
                    x-kubernetes-preserve-unknown-fields: true
              router:
                description: The OpenAI endpoint.
                type: object
                properties:
                  replicas:
                    description: 'How many pods. Left out: starts at 1, then belongs to whoever scales the Deployment.'
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  resources:
                    description: 'The router container''s resources. Left out: it requests 100m of CPU and 256Mi of memory.'
                    type: object
                    properties:
                      requests:
                        additionalProperties:
                          minimum: 0
                          pattern: ^\+?([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:([KMGTPE]i|[numkMGTPE])|[eE]([-+]?[0-9]{1,2}))?$
                          x-kubernetes-preserve-unknown-fields: true
                        description: What the scheduler reserves for the container.
                        type: object
                      limits:
                        additionalProperties:
                          minimum: 0
                          pattern: ^\+?([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:([KMGTPE]i|[numkMGTPE])|[eE]([-+]?[0-9]{1,2}))?$
                          x-kubernetes-preserve-unknown-fields: true
                        description: The most that the container may use.
                        type: object
                  env:
                    description: More environment variables.
                    items:
                      required:
                      - name
                      type: object
                      properties:
                        name:
                          description: The variable's name.
                          type: string
                        value:
                          description: 'Its value, exactly as written: $(NAME) is not expanded.'
                          type: string
                        valueFrom:
                          description: Where its value comes from, instead of value.
                          type: object
                          properties:
                            secretKeyRef:
                              description: A key of a Secret.
                              required:
                              - name
                              - key
                              type: object
                              properties:
                                name:
                                  description: The object's name, in the resource's namespace.
                                  maxLength: 253
                                  type: string
                                key:
                                  description: The key within it.
                                  type: string
                                optional:
                                  description: Whether the pod may start without the object or the key.
                                  type: boolean
                            configMapKeyRef:
                              description: A key of a ConfigMap.
                              required:
                              - name
                              - key
                              type: object
                              properties:
                                name:
                                  description: The object's name, in the resource's namespace.
                                  maxLength: 253
                                  type: string
                                key:
                                  description: The key within it.
                                  type: string
                                optional:
                                  description: Whether the pod may start without the object or the key.
                                  type: boolean
                            fieldRef:
                              description: A field of the pod.
                              required:
                              - fieldPath
                              type: object
                              properties:
                                fieldPath:
                                  description: A field of the pod, such as metadata.name.
                                  type: string
                                apiVersion:
                                  description: The version of the schema that the path is written for.
                                  type: string
                    type: array
                  podTemplate:
                    description: A pod's metadata and spec, merged over the router's pod, lists by name. Its container is
                      router.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  fallback:
                    description: Whether another engine does the work of a stage that is missing. If not, the request fails.
                    type: object
                    properties:
                      encode:
                        description: 'Whether the engine that prefills encodes media itself when no encoder can. Default:
                          true.'
                        type: boolean
                      prefill:
                        description: 'Whether decode computes the prompt itself when no prefill engine can. Default: true.'
                        type: boolean
                      decode:
                        description: 'Whether a prefill engine writes the answer when no decode engine can. Default: true.'
                        type: boolean
                  limits:
                    description: Bounds on what clients may send.
                    type: object
                    properties:
                      maxBodySize:
                        description: 'The largest request body. Default: 64Mi.'
                        minimum: 1
                        pattern: ^\+?([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:([KMGTPE]i|[numkMGTPE])|[eE]([-+]?[0-9]{1,2}))?$
                        x-kubernetes-int-or-string: true
                      maxMediaItems:
                        description: 'The most images, videos and audio clips in one request. Default: 64.'
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                      maxInFlight:
                        description: 'The most requests that each router pod serves at once. It refuses the rest. Default:
                          1024.'
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                      requestTimeout:
                        description: 'How long a request may take from start to end. Default: 10m.'
                        exclusiveMinimum: true
                        minimum: 0
                        pattern: ^(?:(?:([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ms|us|ns|h|m|s))+|[0-9]+(?:\.[0-9]*)?|\.[0-9]+)$
                        x-kubernetes-preserve-unknown-fields: true
                  media:
                    description: Where the router may fetch media from.
                    type: object
                    properties:
                      allowPublic:
                        description: 'Whether media URLs may name any public address. Default: true.'
                        type: boolean
                      allowedHosts:
                        description: Hosts that media URLs may always name, as host or host:port. These may be private.
                        items:
                          type: string
                        type: array
              security:
                description: How the cluster's pods recognise each other.
                type: object
                properties:
                  cacheKeySecretRef:
                    description: 'The Secret with the key, of 16 characters or more, that pods prove to each other. Left out:
                      one is made.'
                    required:
                    - name
                    - key
                    type: object
                    properties:
                      name:
                        description: The object's name, in the resource's namespace.
                        maxLength: 253
                        type: string
                      key:
                        description: The key within it.
                        type: string
              runtimeImage:
                description: 'The image of the router and the connectors. Left out: the operator''s own.'
                type: string
              imagePullSecrets:
                description: Credentials for pulling the engine and runtime images.
                items:
                  required:
                  - name
                  type: object
                  properties:
                    name:
                      description: The name of a Secret in the resource's namespace.
                      maxLength: 253
                      type: string
                type: array
          status:
            description: What the operator last saw.
            type: object
            properties:
              observedGeneration:
                description: The generation of the spec that the operator last acted on.
                type: integer
              conditions:
                description: Valid and Ready.
                items:
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                  properties:
                    type:
                      description: 'Valid: the spec passed every check. Ready: every pool and the router are rolled out and
                        ready.'
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause, in one word.
                      type: string
                    message:
                      description: The cause, for people.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this describes.
                      type: integer
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      type: string
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              topology:
                description: 'E/P/D, E/PD, P/D or PD: slashes part the stages that run in different pools.'
                type: string
              pools:
                additionalProperties:
                  required:
                  - replicas
                  - readyReplicas
                  - updatedReplicas
                  type: object
                  properties:
                    replicas:
                      description: How many pods are wanted.
                      type: integer
                    readyReplicas:
                      description: How many are ready.
                      type: integer
                    updatedReplicas:
                      description: How many run the latest template.
                      type: integer
                description: The pods of each pool.
                type: object
              router:
                description: The router's pods.
                required:
                - replicas
                - readyReplicas
                - updatedReplicas
                type: object
                properties:
                  replicas:
                    description: How many pods are wanted.
                    type: integer
                  readyReplicas:
                    description: How many are ready.
                    type: integer
                  updatedReplicas:
                    description: How many run the latest template.
                    type: integer
              pods:
                description: Ready and wanted pods of every pool and the router, on one line.
                type: string
              endpoint:
                description: The base URL for OpenAI clients inside the Kubernetes cluster.
                type: string
{{- end }}
