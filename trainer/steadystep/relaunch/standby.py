"""A worker's place in the job, held from one launch of its script to the next."""

import math
import time
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from steadystep.contract import env
from steadystep.contract.expansion import TooLong, expand_command
from steadystep.contract.messages import MAX_TEXT, Exit, Generation, Handover, Report, Stop
from steadystep.relaunch.agent_proxy import AgentProxy
from steadystep.relaunch.fork_server import ForkServer
from steadystep.relaunch.launch_env import launch_env
from steadystep.training.base.cuda import require_gpu
from steadystep.training.base.errors import GroupBroken
from steadystep.training.link.elastic import ElasticLink, serve_store
from steadystep.training.link.opening import refusals_reported

_NEWS_SECONDS = 0.02
_PATIENCE = timedelta(hours=1)  # for the group before to finish its step and its checkpoint
_MOST_FUTILE_LAUNCHES = 5
_NOT_OURS = (
    "The script ended without training through Steadystep. Under Relaunch it must use an integration or "
    "steadystep.Run; for a script with neither, set resizeStrategy to Recreate."
)
_FUTILE = f"The workers lost each other in {_MOST_FUTILE_LAUNCHES} launches in a row, before a step was made."


class Standby:
    """Looks like a worker to the agent, and launches the script for each generation."""

    def __init__(self, command: Sequence[str], fork_server: ForkServer) -> None:
        self._command, self._fork_server = command, fork_server
        self._link = ElasticLink()
        self._handover = Handover()
        self._futile_launches = 0

    def run(self) -> int:
        """Returns the worker's exit code; negative for a signal."""
        link, heard = self._link, 0
        with refusals_reported(lambda: link):
            require_gpu()  # before it has a seat: a framework would first wait for its peers, on another backend
        link.update(Report(phase="ready"))
        while not link.stopping and (generation := link.wait_for_generation(heard, math.inf)):
            heard, rank = generation.number, link.rank_in(generation)
            if rank is None and not link.report.generation:
                continue
            if rank is None:
                break
            link.update(Report(phase="forming", generation=heard))
            if generation.halt:
                break  # the last launch has saved all that there is
            try:
                if (code := self._launch(generation, rank)) is not None:
                    return code
            except TooLong as error:
                return self._fail(Exit(code=127, message=f"The command cannot be started: {error}", permanent=True))
            except GroupBroken as fault:
                self._futile_launches += not link.is_revoked(generation)
                if self._futile_launches >= _MOST_FUTILE_LAUNCHES:
                    return self._fail(Exit(code=1, message=f"{_FUTILE} {fault}"[:MAX_TEXT]))
                link.update(Report(phase="broken"))
        link.update(Report(phase="left"))
        return 0

    def _launch(self, generation: Generation, rank: int) -> int | None:
        """Run the script for one generation. Returns its exit code, unless it is to be run again."""
        # A framework's keys are the same in every launch, so each launch needs a store of its own.
        store = serve_store(self._link.host) if rank == 0 else None
        port = self._link.meet(generation, lambda shared: _agree_on_port(shared, store))
        proxy = AgentProxy(self._link, generation)
        variables = launch_env(generation, rank, port) | {
            env.AGENT: proxy.address,
            env.LAUNCH: self._link.report.updated(Report(handover=self._handover)).model_dump_json(),
        }
        self._fork_server.start(expand_command(self._command, variables), variables)
        called_off = self._follow(generation, proxy)
        code = self._fork_server.wait()
        proxy.close()
        if called_off:
            return None
        if proxy.handover:
            return self._take_over(proxy.handover, generation)
        if code == 0 and proxy.script_pid is None:
            return self._fail(Exit(code=1, message=_NOT_OURS, permanent=True))
        return code

    def _follow(self, generation: Generation, proxy: AgentProxy) -> bool:
        """Until the script ends. True if it was ended here, before it had anything to save."""
        link, beat = self._link, time.monotonic()
        while not self._fork_server.connection.poll(_NEWS_SECONDS):
            if proxy.script_pid is None and (link.stopping or link.is_revoked(generation)):
                self._fork_server.kill()
                return True
            proxy.tell(link.generation or generation)
            if link.stopping:
                proxy.tell(Stop())
            if time.monotonic() - beat >= link.timeouts.heartbeat:
                beat, pid = time.monotonic(), proxy.script_pid or self._fork_server.pid
                should_report = proxy.script_pid is not None and link.report.phase != "finished"
                if proxy.hang_detector.has_hung(pid, should_report=should_report):
                    self._fork_server.kill()
        return False

    def _take_over(self, handover: Handover, generation: Generation) -> int | None:
        before, after = self._handover.last_step, handover.last_step
        stepped = (before and before.time) != (after and after.time)
        # With the same seats in the next generation, no peer was lost: the error was the script's or the network's.
        seats = (self._link.generation or generation).seats
        futile = not stepped and self._link.report.phase == "broken" and seats == generation.seats
        self._handover, self._futile_launches = handover, self._futile_launches + 1 if futile else 0
        return self._fail(Exit(code=1, message=_FUTILE)) if self._futile_launches >= _MOST_FUTILE_LAUNCHES else None

    def _fail(self, ending: Exit) -> int:
        self._link.update(Report(exit=ending))
        return ending.code


def _agree_on_port(shared: dist.Store, served: dist.TCPStore | None) -> int:
    if served:
        shared.set("port", str(served.port))
    shared.wait(["port"], _PATIENCE)
    return int(shared.get("port"))
