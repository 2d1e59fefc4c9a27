# Jobs call the Python that runs Snakemake, since they must measure the very libraries that
# `tunebench.load` will use. So `--sdm conda` is never needed, and adds nothing to them.
channels:
  - conda-forge
dependencies:
  - python >=3.11
