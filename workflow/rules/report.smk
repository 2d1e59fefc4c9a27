rule report:
    """Write the plans, the timings and the reports, unless every due job came to nothing."""
    input:
        f"{RUN}/run.json",
        fetched,
        done("confirm"),
        done("peers"),
        done("mix"),
        ceilings_known,
    output:
        f"{RUN}/report.json",
    log:
        f"{RUN}/logs/report.log",
    localrule: True
    conda:
        "../envs/jobs.yaml"
    params:
        step=STEP,
    shell:
        "{params.step:q} report 2> {log:q}"
