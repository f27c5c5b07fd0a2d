-- Keeps the index of queues, whose scores say in which second a writer last added the member.

local index, action, now = KEYS[1], ARGV[1], redis.call('TIME')[1]
if action == 'add' then
  return redis.call('ZADD', index, 'GT', now, ARGV[2])
elseif action == 'scan' then
  return { now, redis.call('ZSCAN', index, ARGV[2], 'MATCH', ARGV[3], 'COUNT', ARGV[4]) }
end
-- Removes the members from ARGV[3] on, unless they were added since the time ARGV[2].
for at = 3, #ARGV do
  local added = redis.call('ZSCORE', index, ARGV[at])
  if added and tonumber(added) < tonumber(ARGV[2]) then
    redis.call('ZREM', index, ARGV[at])
  end
end
