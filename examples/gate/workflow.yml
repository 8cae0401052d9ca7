# Copy to .github/workflows/. It gates this project's demo model: put your own model and data in the last three steps.
name: Quantize
on: pull_request

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    container: debian:12
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - name: Install bitfold
        run: |
          apt-get update
          xargs -a scripts/packages.txt apt-get install -y --no-install-recommends dataset-fashion-mnist
          cmake --preset unity -DBITFOLD_TESTS=OFF
          cmake --build build
          cmake --install build
      - name: Quantize and gate
        run: |
          examples/fashion-mnist/make-data build/data
          examples/gate/run examples/fashion-mnist/model.onnx build/data build/gate
      - name: Show the report
        if: always() && hashFiles('build/gate/report.md') != ''
        run: cat build/gate/report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: quantized
          path: build/gate
