from snakemake.utils import min_version

min_version("9.19")


report: "workflow/report/workflow.rst"


include: "workflow/rules/schedule.smk"
include: "workflow/rules/resources.smk"
include: "workflow/rules/targets.smk"
include: "workflow/rules/prepare.smk"
include: "workflow/rules/measure.smk"
include: "workflow/rules/choose.smk"
include: "workflow/rules/report.smk"
include: "workflow/report/pages.smk"


# Measures whatever is due, chooses the plans and writes the reports.
rule tune:
    default_target: True
    input:
        final_targets,
        published_pages,
