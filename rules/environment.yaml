# Only for `snakemake --use-conda` in a checkout. Otherwise jobs run where bertc is installed.
channels: [conda-forge]
dependencies:
  - python=3.14
  - pip
  # Snakemake reads its copy of this file, in .snakemake/conda.
  - pip: [--constraint ../../constraints.txt, --editable ../..]
