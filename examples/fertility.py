"""Fertility in 219 countries and regions, 1960 to 2013: curves, slopes and bands in one call.

The data are the World Bank's, as statsmodels ships them. Many series have gaps, nine are empty and
three have only three points. Writes fertility.png.
"""

import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import fertility

import jaxspline as js

years = np.arange(1960, 2014)
table = fertility.load_pandas().data.set_index("Country Name")
births = table[[str(year) for year in years]].to_numpy(float)

fits = js.smoothing_spline(years, births)
print(fits)
print("no data:", ", ".join(table.index[~np.asarray(fits.ok)]))

# Each series is drawn over its own years only.
seen = np.where(np.isnan(births), np.nan, years)
grid = np.linspace(np.fmin.reduce(seen, axis=1), np.fmax.reduce(seen, axis=1), 200, axis=1)
curves = [(fits(grid, deriv), 2 * fits.se(grid, deriv)) for deriv in (0, 1)]

figure, panels = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
for panel, (values, margins) in zip(panels, curves, strict=True):
    panel.plot(grid.T, values.T, color="0.85", linewidth=0.5, zorder=0)
    for name in ["Niger", "Iran, Islamic Rep.", "Greenland", "Singapore", "Luxembourg"]:
        row = table.index.get_loc(name)
        (line,) = panel.plot(grid[row], values[row], label=name)
        band = values[row] - margins[row], values[row] + margins[row]
        panel.fill_between(grid[row], *band, color=line.get_color(), alpha=0.3, linewidth=0)
        if panel is panels[0]:
            panel.plot(years, births[row], ".", color=line.get_color(), markersize=3)
panels[0].set(xlabel="year", ylabel="births per woman")
panels[1].set(xlabel="year", ylabel="change per year, ± 2 standard errors", ylim=(-0.45, 0.2))
panels[1].legend(loc="lower left", fontsize="small")
figure.savefig("fertility.png", dpi=90)
