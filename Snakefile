from snakemake.utils import min_version

min_version("9.19")


include: "workflow/rules/schedule.smk"
include: "workflow/rules/prepare.smk"
include: "workflow/rules/measure.smk"
include: "workflow/rules/choose.smk"
include: "workflow/rules/report.smk"


rule tune:
    default_target: True
    """Measure whatever is due, choose the plans and write the reports."""
    input:
        final_targets,
