"""Ways to read a feed."""


async def take_all(sessions, name="crm"):
    notices = []
    while taken := await sessions.take_notices(name):
        await sessions.ack_notices(name, [each.id for each in taken])
        notices += taken
    return notices


def told(notices):
    return [(each.wait.tool, each.wait.kind) if each.wait else (each.input_id, each.outcome.status) for each in notices]
