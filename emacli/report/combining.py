"""One report for a call that made several passes."""

from dataclasses import replace

from emacli.report.schema import InputInfo, Report


def combined(reports: list[Report]) -> Report:
    """Every output gets a coefficient for each input that any pass has."""
    if len(reports) == 1:
        return reports[0]
    inputs: dict[tuple[str, str], InputInfo] = {}
    for report in sorted(reports, key=lambda report: -len(report.inputs)):  # the longest series gives the order
        for own in report.inputs:
            inputs.setdefault((own.path, own.location), own)
    outputs = []
    for report in reports:
        for output in report.outputs:
            shares = {(own.path, own.location): c for own, c in zip(report.inputs, output.coefficients, strict=True)}
            outputs.append(replace(output, coefficients=[shares.get(key, 0.0) for key in inputs]))
    widest = max(reversed(reports), key=lambda report: len(report.inputs))
    read, seconds = sum(report.bytes_read for report in reports), reports[-1].seconds
    return replace(widest, inputs=list(inputs.values()), outputs=outputs, bytes_read=read, seconds=seconds)
