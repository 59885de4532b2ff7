"""Model exporters for the `export` command: ONNX graphs and PLINK score files."""
