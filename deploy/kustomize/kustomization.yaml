# The operator as its chart installs it by default. No image is published, so the one here is a placeholder that no
# node can pull: replace it in an overlay, with `images`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - crd.yaml
  - operator.yaml
configurations:
  - image-fields.yaml
patches:
  # `images` cannot rewrite part of an argument, so the runtime image reaches its flag by way of an annotation.
  - target: {kind: Deployment, name: epd-operator}
    patch: |
      - op: add
        path: /spec/template/metadata/annotations
        value: {}
      - op: copy
        from: /spec/template/spec/containers/0/image
        path: /spec/template/metadata/annotations/epd.dev~1runtime-image
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value:
          name: RUNTIME_IMAGE
          valueFrom:
            fieldRef: {apiVersion: v1, fieldPath: "metadata.annotations['epd.dev/runtime-image']"}
      - op: replace
        path: /spec/template/spec/containers/0/args/0
        value: --runtime-image=$(RUNTIME_IMAGE)
