"""Which devices of a run mask together, which reply in clear, and which cannot take part."""

from collections.abc import Callable, Collection, Mapping, Sequence

from fewfed.common.errors import PodError, RunError, listed
from fewfed.common.protocol.consent import ALL, SMALLEST_POD
from fewfed.common.protocol.description import Description
from fewfed.common.protocol.payload import SERVER
from fewfed.server.clients.pods import Cohort, Devices, Pod, dealt, intact, members, new_token
from fewfed.server.run.job import Joining

_CONSENT = (
    f'An owner allows that with allow_clear = ["{ALL}"] at the top of owner.toml, and a restart. '
    "`fewfed device up --allow-clear` writes that line, as `fewfed fleet add --allow-clear` does for a new "
    "device."
)


class Admission:
    def __init__(
        self,
        cohort: Cohort,
        joining: Joining,
        say: Callable[[str], None],
        clear_verbs: Sequence[str] = (),
        *,
        masking: bool = True,
        min_pod: int = SMALLEST_POD,
    ) -> None:
        """`cohort` is kept up to date. To `clear_verbs`, the method needs each device's own reply."""
        self.cohort, self._joining, self._say, self._said = cohort, joining, say, set[str]()
        self._clear_verbs, self._masking, self._min_pod = clear_verbs, masking, min_pod
        self.barred: dict[str, str] = {}  # why each of these can be in no sum

    @property
    def masking_pods(self) -> list[Pod]:
        return self.cohort.pods if self._masking else []

    def barred_from(self, *, summed: bool) -> dict[str, str]:
        """Only a sum needs a pod."""
        return {name: why for name, why in self.barred.items() if summed or name in self.cohort.left_out}

    def lacking_consent(self, name: str, said: Description) -> str | None:
        if verbs := [verb for verb in self._clear_verbs if not said.consent.allows_clear(verb)]:
            return (
                f"{name} only masks its replies, and this method needs its own to {listed(verbs)}. "
                "Choose another method, or have its owner add those to allow_clear in owner.toml."
            )
        if not (self._masking or said.consent.allows_clear(ALL)):
            return f"{name} only masks its replies, and privacy.masking is false. {_CONSENT}"
        return None

    def deal(self, joined: Devices, levels: Mapping[str, int], *, launching: bool) -> None:
        """Pods are fixed within a run. Only at its start, or on regrouping, do they break up or grow."""
        cohort, regrouping = self.cohort, launching and self._joining.regroup
        left_out = {*cohort.left_out, *cohort.blamed * regrouping}
        devices = {name: self._raised(joined[name]) for name in joined if name not in {SERVER, *left_out}}
        pods = earlier = cohort.pods or self._joining.pods * launching
        if afresh := regrouping or (launching and not cohort.pods):
            pods = [pod for pod in earlier if intact(pod, devices, levels)]
        unexposed = {name: said for name, said in devices.items() if name not in cohort.clear}
        pods = dealt(
            [pod for pod in pods if pod.keys().isdisjoint(cohort.clear)], unexposed, levels, fixed=not afresh
        )
        self.barred = dict.fromkeys(left_out, "the run was regrouped without it")
        if self._masking:
            self._bar(devices, pods, levels, launching)
        changed = [pod for pod in earlier if pod not in pods]
        if regrouping:
            cohort.run, cohort.left_out, cohort.blamed = new_token(), sorted(left_out), []
        cohort.masked &= self._masking and not (regrouping and changed and cohort.pods)
        cohort.pods = pods
        if launching and pods and self._masking:
            self._remark(devices, changed)

    def note_clear(self, names: Collection[str]) -> None:
        """Before these are asked for their own numbers."""
        self.cohort.masked &= not set(names) - {SERVER}

    def stopped(self, reason: str, faults: Mapping[str, str]) -> RunError:
        """The error that ends a run, given the devices at fault in its last exchange."""
        blamed = sorted(faults.keys() & members(self.masking_pods))
        if not blamed:
            return RunError(reason)
        self.cohort.blamed = blamed
        text = (
            f"{PodError.OPENING}, and it lacks {listed(blamed)}. "
            f"{blamed[0]}: {faults[blamed[0]]}. Every finished round is kept."
        )
        if not self._joining.real:
            return RunError(
                f"{text} With privacy.masking = false, a run leaves out only the device at fault."
            )
        return PodError(text)

    def _raised(self, said: Description) -> Description:
        """As if its owner had asked for the run's smallest pod."""
        consent = said.consent.model_copy(update={"min_pod": max(said.consent.min_pod, self._min_pod)})
        return said.model_copy(update={"consent": consent})

    def _bar(self, devices: Devices, pods: list[Pod], levels: Mapping[str, int], launching: bool) -> None:
        """A device with no pod replies in clear only if its whole level has none, and its owner agrees."""
        keys = {name: key for pod in pods for name, key in pod.items()}
        masked_levels, loose = set(map(levels.get, keys)), sorted(devices.keys() - keys.keys())
        clear = [name for name in loose if name in self.cohort.clear or levels.get(name) not in masked_levels]
        unwilling = [name for name in clear if not devices[name].consent.allows_clear(ALL)]
        cause = (
            f"Masks need a group, or pod, of at least {self._min_pod} devices with examples"
            f"{' in a level' * bool(levels)}, and there is none for {listed(clear)}"
        )
        excused = self.cohort.clear or (self._joining.skip_misfits and len(unwilling) < len(devices))
        if unwilling and launching and not excused:
            raise RunError(
                f"{cause}. Bring more online. Without a pod the server reads each device's own sums, which "
                f"is not allowed on {listed(unwilling)}. {_CONSENT}"
            )
        if clear != unwilling:
            self.cohort.masked, self.cohort.clear = False, sorted({*self.cohort.clear, *clear} - {*unwilling})
            self._say_once(f"Not masked. {cause}, so the server reads each one's own sums.")
        for name in sorted({*loose} - {*clear} | {*unwilling}):
            self.barred[name] = "it has no pod yet"
            self._say_once(f"{name} has no pod, so it is in no sum until more join, or the next run.")
        rekeyed = [name for name, key in keys.items() if name in devices and devices[name].key != key]
        self.barred |= dict.fromkeys(rekeyed, "it has a new key, which its pod does not know")

    def _remark(self, devices: Devices, changed: list[Pod]) -> None:
        """On what masks will not hide in this run."""
        if self._clear_verbs:
            self._say(
                f"Not masked. This method reads each device's own reply to {listed(self._clear_verbs)}."
            )
        if changed:
            self._say(
                f"The pods of {listed(sorted(members(changed)))} have changed. By comparing totals, the "
                "server could work out the sums of a device that has left or entered."
            )
        holders = (
            [name for name in pod if name in devices and devices[name].gold] for pod in self.cohort.pods
        )
        if few := sorted(name for own in holders if len(own) < SMALLEST_POD for name in own):
            self._say(
                f"Too few pod-mates of {listed(few)} hold labels. Masks hide a sum over labels only among "
                "its holders, so the server can learn much of theirs."
            )

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)
