site_name: Rabbet
theme:
  name: readthedocs
  highlightjs: false
extra_css:
  - site.css
hooks:
  - tools/site.py
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: index.md
  - Start:
      - pytorch.md
      - onnx.md
      - tables.md
      - pictures.md
      - tutorial.md
      - migrating.md
  - Training from files:
      - training.md
      - data.md
  - Arrays and numbers:
      - arrays.md
      - sparse.md
      - numbers.md
      - accuracy.md
      - narrow.md
  - Compiling:
      - transforms.md
      - jit.md
      - state.md
      - loops.md
      - inspecting.md
  - Models:
      - layers.md
      - embeddings.md
      - convolution.md
      - attention.md
      - distributions.md
  - Running:
      - systems.md
      - devices.md
      - distributed.md
      - settings.md
      - performance.md
  - Contributors:
      - architecture.md
      - contributing.md
