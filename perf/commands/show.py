"""Print the tables of result files."""

from argparse import ArgumentParser, Namespace

from fusedloss.perf.commands.arguments import add_result_file_arguments, load_result_files
from fusedloss.perf.report import gaps, markdown, table


def add_arguments(parser: ArgumentParser) -> None:
    add_result_file_arguments(parser)
    parser.add_argument(
        "--format",
        choices=["text", "markdown", "markdown-errors"],
        default="text",
        help="markdown has times and memory, and markdown-errors the errors (default: %(default)s)",
    )


def run_command(args: Namespace) -> int:
    print(format_results(args))
    return 0


def format_results(args: Namespace) -> str:
    runs, case_results = load_result_files(args)
    if args.format == "markdown":
        return markdown.format_speed_table(case_results)
    if args.format == "markdown-errors":
        return markdown.format_error_table(case_results)
    headings = dict.fromkeys(map(table.format_heading, runs))
    blocks = *headings, *map(table.format_case_table, case_results), gaps.format_gaps(case_results)
    return "\n\n".join(filter(None, blocks))
