site_name: Rabbet
theme:
  name: readthedocs
  highlightjs: false
hooks:
  - tools/site.py
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Start:
      - tutorial.md
      - pytorch.md
      - onnx.md
      - tables.md
      - migrating.md
  - Manual:
      - arrays.md
      - sparse.md
      - numbers.md
      - accuracy.md
      - transforms.md
      - jit.md
      - state.md
      - loops.md
      - layers.md
      - embeddings.md
      - convolution.md
      - attention.md
      - narrow.md
      - distributions.md
      - training.md
      - data.md
      - pictures.md
      - devices.md
      - distributed.md
      - inspecting.md
      - settings.md
      - performance.md
  - Contributors:
      - architecture.md
      - contributing.md
