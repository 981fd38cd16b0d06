"""A fleet's history of serving statistics, and its drift alerts. All of it comes from totals."""

from fewfed.common.stats.drift import Alert
from fewfed.server.fleet.folder import FleetFolder, Period


def periods(folder: FleetFolder) -> list[Period]:
    """Of every model, oldest first."""
    return folder.statistics().periods


def drift_alerts(folder: FleetFolder) -> list[Alert]:
    """Of the model in force."""
    kept, published = folder.statistics(), folder.published()
    monitors = kept.monitors.values() if published and published.id == kept.model else ()
    return [monitor.alert for monitor in monitors if monitor.alert]


def blind_spots(folder: FleetFolder) -> list[str]:
    """Sentences on what is not being watched, and why. They are no alerts."""
    kept, published = folder.statistics(), folder.published()
    return kept.blind_spots if published and published.id == kept.model else []
