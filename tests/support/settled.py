"""A simulated site with a history: two days, a supplement, a void hour, an underpaid day and hostile text."""

from contextlib import closing, contextmanager
from io import BytesIO

from PIL import Image
from sqlalchemy import make_url

from sledger.bundles.kubo import Kubo
from sledger.bundles.sources import bundle_limits
from sledger.demo.site import SITE, new_key, settle
from sledger.protocol.fields import pack_id
from tests.support.rig import Rig
from tests.support.sites import simulated_site

SERIAL = "=1+1<img/src=x/onerror=alert(1)>"
NOTE = '@SUM(A1) "><script>document.title="taken"</script>{{ 7 * 7 }}'


def png():
    Image.new("L", (3, 1)).save(file := BytesIO(), "PNG")
    return file.getvalue()


@contextmanager
def settled_site(folder, kubo):
    """Hours 0 and 1 end 2026-09-28, and the rest are the 29th. Hour 2 is void. Only 0 to 3 have samples."""
    with (
        simulated_site(folder, machines=2, hours=26, settles=True) as site,
        closing(Rig(site, folder, make_url(f"sqlite:///{folder}/custodian.db"))) as rig,
    ):
        rig.govern(
            "enrolMachines", pack_id(SITE), [(pack_id("odd"), 1, 0, new_key().address, "<b>X1", [SERIAL])]
        )
        rig.restart([Kubo(kubo.api)])
        rig.cut_off(0)
        for hour in (1, 2, 3):
            rig.meter(hour)
            rig.work(hour + 1, 120)
            if hour == 2:
                rig.govern("revokeKey", site.keys[0].address, site.hour_start(3))
                rig.name_next_key()
        rig.work(26, 120)
        settle(site)

        # An operator can log any folder, with or without Sledger's command.
        (album := folder / "album").mkdir()
        (album / "seal.png").write_bytes(png())
        (album / "x.html").write_text(NOTE)
        photos = Kubo(kubo.api).publish(album, bundle_limits(0))
        inspection = site.contracts.registry.functions.logInspection(pack_id("odd"), False, photos, NOTE)
        site.chain.send(inspection, site.operator)
        yield site
