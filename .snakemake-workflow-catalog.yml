usage:
  mandatory-flags:
    desc: Run it where the tunebench package is installed; `pip install ".[cuda12]"` in the clone does that.
    flags: ""
  software-stack-deployment:
    conda: false
    singularity: false
    singularity+conda: false
  report: true
