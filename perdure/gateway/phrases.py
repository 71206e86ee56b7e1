"""What Perdure itself says to people, in English and Chinese."""

from typing import NamedTuple

from perdure.schemas.chat import Language


class Phrase(NamedTuple):
    en: str
    zh: str

    def say(self, language: Language | None, **facts: object) -> str:
        return (self.zh if language == "zh" else self.en).format(**facts)


# Arriving.
PAIR = Phrase(
    "I don't know you yet. Your pairing code is {code}. An admin lets you in with: "
    "perdure pairing approve {code}",
    "你还没有获得授权。你的配对码是 {code}，请管理员运行：perdure pairing approve {code}",
)
NO_ROOM_TO_PAIR = Phrase(
    "I don't know you yet. Ask an admin to let you in.", "你还没有获得授权，请联系管理员。"
)
DISABLED = Phrase("An admin has disabled your account.", "你的账号已被管理员停用。")
GROUP_DISABLED = Phrase("An admin has switched me off in this group.", "管理员已在本群停用机器人。")
WELCOME = Phrase("You have been let in. Please send your message again.", "你已获得授权，请重新发送消息。")
LINKED = Phrase("This account is now the user {user}.", "此账号已关联到用户 {user}。")
BAD_LINK_CODE = Phrase("That code is wrong, used or too old.", "关联码有误、已使用或已过期。")
LINK_IN_PRIVATE = Phrase(
    "A link code only works in a direct chat. That one is now void.", "关联码只能在单聊中使用，该码已作废。"
)
LINK_IN_A_CHAT = Phrase("Send that in a direct chat with the bot.", "请在与机器人的单聊中发送。")
UNSUPPORTED = Phrase(
    "I can't read this kind of message ({kind}). Please send text, an image or a file.",
    "暂不支持这种消息（{kind}），请发送文字、图片或文件。",
)
TOO_MANY = Phrase(
    "{count} messages are already waiting here, so this one was not taken.",
    "已有 {count} 条消息在排队，本条未被接收。",
)
NOT_DONE = Phrase("{why}", "未能执行：{why}")
NOT_SET_UP = Phrase(
    "Perdure's settings need an admin's attention, so this message was not taken.",
    "Perdure 的配置有问题，本条消息未被接收，请联系管理员。",
)
KEPT_FOR_LATER = Phrase(
    "Perdure's settings need an admin's attention. Messages here are kept until then.",
    "Perdure 的配置有问题，请联系管理员。这里的消息会保留，修复后再处理。",
)
BEHIND_A_WAIT = Phrase(
    "Your message is in line: the task here is waiting for an approval, an answer or an admin.",
    "你的消息已排队：这里的任务正在等待审批、回答或管理员处理。",
)
BROKEN = Phrase(
    "That failed inside Perdure; the cause is in the service's log.", "Perdure 内部出错，原因见服务日志。"
)
QUESTION_IS_OVER = Phrase("That question is no longer open.", "这个问题已经结束。")
NOT_YOUR_QUESTION = Phrase("Only the person who was asked can answer that.", "只有被提问的人可以回答。")

# Working.
SEEN = Phrase("Got it.", "收到。")
WORKING = Phrase("Working…", "正在处理…")
USING = Phrase("Using {tool}…", "正在使用 {tool}…")
WAITING = Phrase("Waiting…", "正在等待…")
ANSWER_FOLLOWS = Phrase("The answer will follow in a new message.", "结果将另发一条消息。")
STILL_WORKING = Phrase(
    "Still working: step {step}, after {minutes} min.", "仍在处理：第 {step} 步，已用时 {minutes} 分钟。"
)

# Delivering.
LATE = Phrase("(Delayed. This was ready at {time}.)", "（延迟送达，完成于 {time}。）")
REPEAT = Phrase("(This may be a repeat.)", "（本条可能重复。）")
REPEATED_FILE = Phrase("repeat-{name}", "重发-{name}")
NOT_DELIVERED = Phrase("A message for this chat could not be delivered. {why}", "有一条消息未能送达。{why}")
CUT_OFF = Phrase(
    "(The answer is cut short: the model reached its output limit.)", "（模型输出达到上限，回答不完整。）"
)
BLANK = Phrase("(There is nothing to show.)", "（没有可显示的内容。）")
FROM_SESSION = Phrase("From the session {session}:", "来自会话 {session}：")
ENDINGS = {
    "failed": Phrase("The task failed.", "任务失败。"),
    "stopped": Phrase("The turn was stopped.", "任务已停止。"),
    "paused": Phrase("The task is paused.", "任务已暂停。"),
    "timed out": Phrase("The task ran out of time.", "任务超时。"),
}
HELD_UP = Phrase("The task is waiting, and will go on by itself.", "任务正在等待，之后会自动继续。")
HOST_IS_AWAY = Phrase(
    "The host {host}, which has this session's workspace, does not answer. The task goes on when it is "
    "back, or when an admin moves it. A new session need not wait.",
    "此会话的工作区所在的主机 {host} 没有响应。主机恢复或管理员迁移后，任务会继续。新会话无需等待。",
)
NEEDS_AN_ADMIN = Phrase("The task is waiting for an admin.", "任务正在等待管理员处理。")
APPROVAL = Phrase("Approval {id}", "审批 {id}")
NEEDED_TO_RUN = Phrase("Approval {id} is needed to run:", "以下操作需要审批（{id}）：")
FROM_AN_ADMIN = Phrase("An admin has to give it.", "需要由管理员批准。")
ASKED_BY = Phrase("Asked by {user}.", "申请人：{user}。")
OR_TYPE = Phrase(
    "Or send {prefix}approve {id} or {prefix}deny {id}",
    "也可以发送 {prefix}approve {id} 或 {prefix}deny {id}",
)
APPROVE = Phrase("Approve", "批准")
APPROVE_FOR_SESSION = Phrase("For this chat", "本会话均批准")
DENY = Phrase("Deny", "拒绝")
CHOOSE = Phrase("Choose one, or write your answer.", "请选择，或直接回复。")
VERDICTS = {
    "approved": Phrase("Approved by {by}.", "已由 {by} 批准。"),
    "denied": Phrase("Denied by {by}.", "已由 {by} 拒绝。"),
    "expired": Phrase("Expired.", "已过期。"),
    "withdrawn": Phrase("No longer needed.", "已撤回。"),
    "answered": Phrase("Answered.", "已回答。"),
}

# Commands.
NEEDS_A_SESSION = Phrase("/{command} needs a session: name one.", "/{command} 需要指定会话。")
NOTHING_YET = Phrase("Nothing has been asked in this session yet.", "本会话还没有任何内容。")
USAGE_OF = Phrase("Write it as: {form}", "用法：{form}")
NEW_SESSION = Phrase("This is a new session now.", "已开始新会话。")
NEW_BY_NAME = Phrase(
    "Here a session goes by its name: give another, or none, to begin a new one.",
    "此处按名称区分会话，换一个名称即可。",
)
NOT_YOUR_TASK = Phrase(
    "Someone else's task is under way here. Only they or an admin can do that.",
    "这里有其他人的任务正在进行，只有本人或管理员可以这样做。",
)
ADMINS_ONLY = Phrase("Only an admin can do that.", "只有管理员可以这样做。")
NOT_FOR_YOUR_ROLE = Phrase("Your role does not allow that.", "你的角色无权这样做。")
BACKGROUND_STOPPED = Phrase("Its background work was stopped.", "后台任务已停止。")
NO_OPEN_TURN = Phrase("There is no open turn.", "当前没有进行中的任务。")
STILL_IN_LINE = Phrase(
    "{count} message(s) in line will still be answered; `stop --all` stops those too.",
    "排队中的 {count} 条消息仍会处理；`stop --all` 可一并停止。",
)
MODEL_IS = Phrase("The model is {model}.", "当前模型：{model}。")
MODEL_NOW = Phrase("This session now uses {model}.", "本会话已切换到 {model}。")
MODEL_NOT_OFFERED = Phrase("You can choose from: {models}.", "可选模型：{models}。")
USAGE = Phrase(
    "This session: {session}. You today: {today}.",
    "本会话：{session}。你今天：{today}。",
)
TOKENS = Phrase("{read:,} tokens in, {written:,} out{cost}", "输入 {read:,} token，输出 {written:,}{cost}")
WILL_COMPACT = Phrase(
    "The conversation will be compacted before the next answer.", "将在下次回答前压缩对话。"
)
NAME_AN_APPROVAL = Phrase(
    "{count} approvals are waiting here: name one, as in /{command} ID.",
    "这里有 {count} 个待审批项，请指定编号，如 /{command} ID。",
)
DECIDED = {
    "approved": Phrase("Approval {id} is approved.", "审批 {id} 已批准。"),
    "denied": Phrase("Approval {id} is denied.", "审批 {id} 已拒绝。"),
}
PAIRED = Phrase("{name} is now the user {user}.", "已授权 {name}，用户名为 {user}。")

# Jobs.
JOB_NEWS = {
    "result": Phrase("⏰ {job}", "⏰ 定时任务：{job}"),
    "failed": Phrase("The job {job} failed.", "定时任务 {job} 失败。"),
    "undelivered": Phrase(
        "The job {job} ran, but its result could not be delivered.", "定时任务 {job} 已运行，但结果未能送达。"
    ),
    "missed": Phrase(
        "The job {job} was missed, since it could not begin in time.", "定时任务 {job} 未能按时开始，已错过。"
    ),
    "waiting": Phrase("The job {job} is waiting for a person.", "定时任务 {job} 正在等待人工处理。"),
    "stuck": Phrase(
        "The job {job} is skipping its times, since an earlier run is not over.",
        "定时任务 {job} 的上一次运行尚未结束，后续已被跳过。",
    ),
}
JOB_IS_LATE = Phrase("(Late. This was due at {time}.)", "（已延迟，原定于 {time}。）")
JOB_IS_PAUSED = Phrase(
    "It has failed several times in a row, and is paused. To go on: {prefix}cron resume {job}",
    "已连续多次失败，任务已暂停。恢复请发送：{prefix}cron resume {job}",
)
JOB_STATES = {
    "active": Phrase("next at {next}", "下次 {next}"),
    "paused": Phrase("paused", "已暂停"),
    "done": Phrase("over", "已结束"),
}
NO_JOBS = Phrase(
    "There are no jobs here. Ask for one in your own words.", "这里还没有定时任务，直接告诉我要安排什么即可。"
)
NO_RUNS = Phrase("It has not run yet.", "该任务还没有运行过。")
RUN_BEGUN = Phrase("It is running now.", "已开始运行。")
RUN_SKIPPED = Phrase("It was not run. {why}", "未运行。{why}")
JOB_REMOVED = Phrase("Removed {job}.", "已删除 {job}。")

# Learning.
LESSONS = {
    "remembered": Phrase("Remembered: {what}", "已记住：{what}"),
    "forgot": Phrase("Forgot: {what}", "已忘记：{what}"),
    "learnt": Phrase("Learnt the skill {what}", "学会了技能 {what}"),
    "amended": Phrase("Amended the skill {what}", "修订了技能 {what}"),
    "proposed": Phrase("Proposed: {what}", "待确认：{what}"),
}
SEE_PROPOSALS = Phrase("See {prefix}proposals", "请查看 {prefix}proposals")
PROPOSAL_IS = {
    "accepted": Phrase("Proposal {id} is accepted.", "已接受修改 {id}。"),
    "rejected": Phrase("Proposal {id} is rejected.", "已拒绝修改 {id}。"),
}
UNDONE = Phrase("My latest change to memory is undone.", "已撤销我对记忆的最近一次修改。")
NONE_HERE = Phrase("There are none here.", "这里还没有。")
